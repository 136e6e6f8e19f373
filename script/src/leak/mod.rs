//! `assert_no_leak`: runs something again and again, and says which lines made what piled up.

mod plot;
mod terminal;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use nnscript_core::{Engine, ErrorKind, LiveTensor, Memory, Origin};
use nnscript_engine::ext::Bytes;
use nnscript_io::formats::check_writable;
use nnscript_io::names;

use crate::fault::{Fault, Result};
use crate::runner::Run;
use crate::{ProcessMemory, Progress, chart};

const MAX_ROUNDS: usize = 1_000_000;
/// Between the first rounds and the last, about this many are printed.
const PRINTED_ROUNDS: usize = 10;
/// The heap may grow by this much, so that a script can keep a short list of scores.
const HEAP_SLACK: usize = 4096;
const MAX_LINES_BLAMED: usize = 12;
const MAX_NAMES_A_LINE: usize = 3;

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub engine: Memory,
    pub process: ProcessMemory,
    /// False on a GPU.
    tensors_are_on_heap: bool,
}

impl Reading {
    pub fn take(run: &Run) -> Self {
        run.settle();
        Self {
            engine: run.engine.memory(),
            process: run.host.process_memory(),
            tensors_are_on_heap: nnscript_engine::host::is_on_heap(&run.engine),
        }
    }

    /// The heap apart from tensors, whose count is exact and is judged by itself.
    fn script_heap(&self) -> usize {
        self.process
            .heap_bytes
            .unwrap_or(0)
            .saturating_sub(if self.tensors_are_on_heap {
                self.engine.bytes
            } else {
                0
            })
    }
}

pub(crate) struct LeakCheck {
    pub rounds: usize,
    /// The rounds in which memory may grow. The last of them sets the level.
    pub warmup: usize,
    pub plot: Option<PathBuf>,
}

impl LeakCheck {
    pub fn run(
        &self,
        run: &Run,
        mut body: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<Reading>> {
        self.check_options()?;
        // All that the check keeps is allocated and touched before the level is read, so it never
        // counts.
        let mut readings = vec![Reading::take(run); self.rounds];
        let mut level = Holdings::new();
        for (round, reading) in readings.iter_mut().enumerate() {
            body(round)?;
            if round + 1 == self.warmup {
                level = holdings(&run.engine);
            }
            *reading = Reading::take(run);
            self.print(run, round, *reading);
            run.host.progress(Progress::LeakCheck {
                done: round + 1,
                rounds: self.rounds,
            });
        }
        run.host.print(&terminal::chart(&readings));
        if let Some(path) = &self.plot {
            chart::write(path, &[plot::chart(&readings)])?;
        }

        let steady = &readings[self.warmup - 1..];
        let per_round = |measure: fn(&Reading) -> usize| {
            Bytes(
                measure(&steady[steady.len() - 1])
                    .saturating_sub(measure(&steady[0]))
                    .div_ceil(steady.len() - 1),
            )
        };
        let over = format!("a round over {} rounds", self.rounds);
        let message = if growth(steady, |at| at.engine.bytes) > 0
            || growth(steady, |at| at.engine.tensors) > 0
        {
            let blame = blame(&run.engine, &level, steady.len() - 1);
            format!(
                "memory grew by {} {over}{blame}",
                per_round(|at| at.engine.bytes)
            )
        } else if growth(steady, Reading::script_heap) > HEAP_SLACK {
            format!(
                "the script's own heap grew by {} {over}\n\
                 no tensor was kept: look for an array, map or string that each round adds to, or \
                 a closure cycle",
                per_round(Reading::script_heap)
            )
        } else {
            return Ok(readings);
        };
        Err(Fault::new(ErrorKind::Leak, message).help(
            "let go of what each round keeps; if it is meant to fill up first, pass #{ warmup: \
             rounds }",
        ))
    }

    fn check_options(&self) -> Result<()> {
        let Self { rounds, warmup, .. } = *self;
        let why = if warmup == 0 {
            "assert_no_leak needs a warmup of at least 1 round, which sets the level".to_owned()
        } else if rounds <= warmup {
            format!(
                "with a warmup of {warmup}, assert_no_leak needs at least {} rounds, not {rounds}",
                warmup + 1
            )
        } else if rounds > MAX_ROUNDS {
            format!("assert_no_leak runs at most {MAX_ROUNDS} rounds, not {rounds}")
        } else {
            // A bad path should not wait for the last round to be found.
            return self.plot.iter().try_for_each(|path| {
                chart::check_name(path).and_then(|()| Ok(check_writable(path)?))
            });
        };
        Err(Fault::argument(why))
    }

    fn print(
        &self,
        run: &Run,
        round: usize,
        Reading {
            engine, process, ..
        }: Reading,
    ) {
        if round == 0 {
            run.host
                .print("  round  tensors  in tensors       heap   resident");
        }
        if round < 2
            || round + 1 == self.rounds
            || round.is_multiple_of(self.rounds.div_ceil(PRINTED_ROUNDS))
        {
            let size = |bytes: Option<usize>| {
                bytes.map_or("-".to_owned(), |bytes| Bytes(bytes).to_string())
            };
            let heap = size(process.heap_bytes);
            let resident = size(process.rss_bytes);
            run.host.print(&format!(
                "{round:>7} {:>8} {:>11} {heap:>10} {resident:>10}",
                engine.tensors,
                Bytes(engine.bytes)
            ));
        }
    }
}

/// How far the last reading is above all of the first half. What only swings, or steps up once
/// early on, is 0.
fn growth(readings: &[Reading], measure: fn(&Reading) -> usize) -> usize {
    let early = readings[..readings.len().div_ceil(2)]
        .iter()
        .map(measure)
        .max();
    readings
        .last()
        .map_or(0, measure)
        .saturating_sub(early.unwrap_or(0))
}

/// The bytes and the number of tensors that each line has alive.
type Holdings = BTreeMap<Origin, (usize, usize)>;

fn holdings(engine: &Engine) -> Holdings {
    let mut holdings = Holdings::new();
    for tensor in engine.live_tensors() {
        let (bytes, tensors) = holdings.entry(tensor.origin).or_default();
        *bytes += tensor.bytes;
        *tensors += 1;
    }
    holdings
}

/// A table of the lines that hold more than they did `rounds` ago.
fn blame(engine: &Engine, level: &Holdings, rounds: usize) -> String {
    let gains = holdings(engine)
        .into_iter()
        .map(|(origin, (bytes, tensors))| {
            let before = level.get(&origin).copied().unwrap_or_default();
            (
                bytes.saturating_sub(before.0),
                tensors.saturating_sub(before.1),
                origin,
            )
        });
    let mut gains: Vec<_> = gains
        .filter(|&(bytes, tensors, _)| bytes + tensors > 0)
        .collect();
    gains.sort_by_key(|&(bytes, ..)| std::cmp::Reverse(bytes));

    let live = engine.live_tensors();
    let mut table = "\n bytes/round  tensors/round  made at".to_owned();
    for &(bytes, tensors, origin) in gains.iter().take(MAX_LINES_BLAMED) {
        let file = engine
            .file_name(origin.file)
            .unwrap_or_else(|| "(unknown)".into());
        let bytes = Bytes(bytes.div_ceil(rounds));
        let tensors = (100.0 * tensors as f64 / rounds as f64).ceil() / 100.0;
        let what = contents(live.iter().filter(|tensor| tensor.origin == origin));
        let _ = write!(
            table,
            "\n{bytes:>12}  {tensors:>13}  {file}:{}  {what}",
            origin.line
        );
    }
    if let others @ 1.. = gains.len().saturating_sub(MAX_LINES_BLAMED) {
        let _ = write!(table, "\nand {others} more lines");
    }
    table
}

/// Says what tensors are: by their layers where they have labels, such as `conv2d/kernel/momentum`,
/// and otherwise by their shapes.
fn contents<'a>(tensors: impl Iterator<Item = &'a LiveTensor>) -> String {
    let mut layers = Vec::new();
    let mut others = Vec::new();
    let mut has_weights = false;
    let mut has_state = false;
    for tensor in tensors {
        let (list, name) = match tensor
            .label
            .as_deref()
            .map(|label| (label, label.split_once('/')))
        {
            Some((_, Some((layer, rest)))) => {
                *(if rest.contains('/') {
                    &mut has_state
                } else {
                    &mut has_weights
                }) = true;
                (&mut layers, layer.to_owned())
            }
            Some((label, None)) => (&mut others, label.to_owned()),
            None => (&mut others, format!("{} {}", tensor.dtype, tensor.shape)),
        };
        if list.len() < 100 && !list.contains(&name) {
            list.push(name);
        }
    }
    let role = match (has_weights, has_state) {
        (true, true) => "weights and optimizer state",
        (true, false) => "weights",
        (false, true) => "optimizer state",
        (false, false) => return names::list(&others, MAX_NAMES_A_LINE),
    };
    format!("{role} of {}", names::list(&layers, MAX_NAMES_A_LINE))
}
