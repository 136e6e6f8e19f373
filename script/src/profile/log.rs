//! What a profile remembers. All its room is taken at the start, so that it never looks like a
//! leak.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::time::{Duration, Instant};

use nnscript_core::Origin;
use nnscript_engine::ext::Phase;
use nnscript_engine::host::{Label, Observation};

/// A trace holds this many kernel runs, from the start. The totals count them all.
pub(super) const MAX_SPANS: usize = 200_000;
const MAX_KINDS: usize = 16_384;
const MAX_NAME_BYTES: usize = 1 << 20;
const MAX_LINES: usize = 4096;
const MAX_PLANS: usize = 1024;
const MAX_SAMPLES: usize = 1024;

pub(super) struct Log {
    began: Instant,
    /// The length of the run, once it is closed.
    pub elapsed: Duration,
    kernel_began: Duration,
    /// The first stands for all that there was no room to tell apart.
    pub kinds: Vec<Kind>,
    kind_by_hash: HashMap<u64, usize>,
    names: String,
    pub spans: Vec<Span>,
    pub lines: HashMap<Origin, Holding>,
    pub plans: Vec<Arena>,
    /// The most that was held in each stretch of `sample_time`.
    pub samples: Vec<usize>,
    pub sample_time: Duration,
    bytes: usize,
    pub peak_bytes: usize,
    is_at_peak: bool,
}

/// The runs of one operation in one layer and phase.
#[derive(Default)]
pub(super) struct Kind {
    operation: Range<usize>,
    layer: Option<Range<usize>>,
    pub phase: Phase,
    pub calls: usize,
    pub time: Duration,
}

pub(super) struct Span {
    pub kind: usize,
    pub time: Range<Duration>,
}

/// One line's bytes.
#[derive(Default)]
pub(super) struct Holding {
    now: usize,
    pub most: usize,
    pub at_peak: usize,
}

pub(super) struct Arena {
    pub planned_at: Duration,
    pub bytes: usize,
    pub live_bytes: usize,
}

impl Log {
    pub fn new() -> Self {
        const OTHERS: &str = "(others)";
        let mut kinds = Vec::with_capacity(MAX_KINDS);
        let mut names = String::with_capacity(MAX_NAME_BYTES);
        names.push_str(OTHERS);
        kinds.push(Kind {
            operation: 0..OTHERS.len(),
            layer: Some(0..OTHERS.len()),
            ..Kind::default()
        });
        Self {
            kinds,
            names,
            kind_by_hash: HashMap::with_capacity(MAX_KINDS),
            spans: Vec::with_capacity(MAX_SPANS),
            lines: HashMap::with_capacity(MAX_LINES + 1),
            plans: Vec::with_capacity(MAX_PLANS),
            samples: Vec::with_capacity(MAX_SAMPLES),
            sample_time: Duration::from_micros(1),
            began: Instant::now(),
            elapsed: Duration::ZERO,
            kernel_began: Duration::ZERO,
            bytes: 0,
            peak_bytes: 0,
            is_at_peak: false,
        }
    }

    pub fn note(&mut self, observation: Observation) {
        let now = self.began.elapsed();
        match observation {
            Observation::Held(origin, change) => self.hold(now, origin, change),
            Observation::Started => self.kernel_began = now,
            Observation::Finished(label) => {
                let kind = self.kind_of(label);
                let time = self.kernel_began..now;
                self.kinds[kind].calls += 1;
                self.kinds[kind].time += time.end - time.start;
                if self.spans.len() < MAX_SPANS {
                    self.spans.push(Span { kind, time });
                }
            }
            Observation::Planned {
                arena_bytes,
                live_bytes,
            } if self.plans.len() < MAX_PLANS => self.plans.push(Arena {
                planned_at: now,
                bytes: arena_bytes,
                live_bytes,
            }),
            Observation::Planned { .. } => {}
        }
    }

    pub fn close(&mut self) {
        self.elapsed = self.began.elapsed();
        self.leave_peak();
        self.sample(self.elapsed);
    }

    pub fn operation(&self, kind: &Kind) -> &str {
        &self.names[kind.operation.clone()]
    }

    /// Its layer, or else what it is part of.
    pub fn layer(&self, kind: &Kind) -> &str {
        match (&kind.layer, kind.phase) {
            (Some(layer), _) => &self.names[layer.clone()],
            (None, Phase::Update) => "(optimizer)",
            (None, _) => "(data, loss and other operations)",
        }
    }

    fn kind_of(&mut self, label: &Label) -> usize {
        let hash = self.kind_by_hash.hasher().hash_one(label);
        if let Some(&kind) = self.kind_by_hash.get(&hash) {
            return kind;
        }
        let layer = label.scope.name.as_deref();
        let bytes = self.names.len() + label.operation.len() + layer.map_or(0, str::len);
        if self.kinds.len() == MAX_KINDS || bytes > MAX_NAME_BYTES {
            return 0;
        }
        let mut keep = |name: &str| {
            self.names.push_str(name);
            self.names.len() - name.len()..self.names.len()
        };
        let operation = keep(&label.operation);
        let layer = layer.map(keep);
        self.kinds.push(Kind {
            operation,
            layer,
            phase: label.scope.phase,
            ..Kind::default()
        });
        self.kind_by_hash.insert(hash, self.kinds.len() - 1);
        self.kinds.len() - 1
    }

    fn hold(&mut self, now: Duration, origin: Origin, change: isize) {
        self.sample(now);
        if change < 0 {
            self.leave_peak();
        }
        let has_room = self.lines.len() < MAX_LINES || self.lines.contains_key(&origin);
        let line = self
            .lines
            .entry(if has_room { origin } else { Origin::default() })
            .or_default();
        line.now = line.now.saturating_add_signed(change);
        line.most = line.most.max(line.now);
        self.bytes = self.bytes.saturating_add_signed(change);
        if self.bytes > self.peak_bytes {
            self.peak_bytes = self.bytes;
            self.is_at_peak = true;
        }
        self.sample(now);
    }

    /// The lines are copied on the way down, since a climb sets a new peak at every step.
    fn leave_peak(&mut self) {
        if std::mem::take(&mut self.is_at_peak) {
            for line in self.lines.values_mut() {
                line.at_peak = line.now;
            }
        }
    }

    /// Carries the present level up to `now`. When the samples are full, each two become one.
    fn sample(&mut self, now: Duration) {
        while now >= self.sample_time * MAX_SAMPLES as u32 {
            let pairs = self.samples.len().div_ceil(2);
            for pair in 0..pairs {
                self.samples[pair] = self.samples[2 * pair..]
                    .iter()
                    .take(2)
                    .copied()
                    .max()
                    .unwrap_or(0);
            }
            self.samples.truncate(pairs);
            self.sample_time *= 2;
        }
        let index = (now.as_nanos() / self.sample_time.as_nanos()) as usize;
        self.samples.resize(index + 1, self.bytes);
        self.samples[index] = self.samples[index].max(self.bytes);
    }
}

pub(super) fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "forward",
        Phase::Backward => "backward",
        Phase::Update => "update",
        Phase::Recompute => "recompute",
    }
}
