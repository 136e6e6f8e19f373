//! The exact account of an engine's buffers: how many, how large, and who made them.

use alloc::{collections::BTreeMap, format, rc::Rc, string::String, vec::Vec};
use core::fmt::{self, Write};

use slotmap::{DefaultKey, SlotMap};

use crate::{DType, Error, Shape, Spec, order::sorted_by};

/// The place in the host's program that made a buffer. The default is "unknown".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    /// From [`Engine::file_id`](crate::Engine::file_id).
    pub file: u32,
    /// Counted from 1.
    pub line: u32,
}

/// An engine's own count of its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Buffers alive. A tensor and its reshapes share one.
    pub tensors: usize,
    /// Their total size.
    pub bytes: usize,
    /// The most that `bytes` has been.
    pub peak_bytes: usize,
    /// The most that `bytes` may be.
    pub limit_bytes: Option<usize>,
}

/// One buffer that is alive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveTensor {
    /// The shape that it was made with.
    pub shape: Shape,
    /// The type of its elements.
    pub dtype: DType,
    /// Its size.
    pub bytes: usize,
    /// Where it was made.
    pub origin: Origin,
    /// What it is for, such as `conv2d/kernel`, `conv2d/kernel/momentum` or `workspace`.
    pub label: Option<Rc<str>>,
}

/// A size that prints for people, as in `23.5 kB`. A kB is 1,000 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut size = self.0 as f64;
        let mut units = ["kB", "MB", "GB", "TB", "PB", "EB"].into_iter();
        let mut unit = None;
        while size >= 999.95 {
            (size, unit) = (size / 1000.0, units.next());
        }
        f.pad(&unit.map_or_else(|| format!("{size} B"), |unit| format!("{size:.1} {unit}")))
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    live: SlotMap<DefaultKey, LiveTensor>,
    pub memory: Memory,
    /// The name of file `n` is at `n - 1`.
    files: Vec<Rc<str>>,
}

impl Ledger {
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.memory.limit_bytes.is_none_or(|limit| bytes <= limit.saturating_sub(self.memory.bytes))
    }

    pub fn enter(&mut self, spec: Spec, origin: Origin) -> DefaultKey {
        let (bytes, memory) = (spec.bytes(), &mut self.memory);
        memory.tensors += 1;
        memory.bytes += bytes;
        memory.peak_bytes = memory.peak_bytes.max(memory.bytes);
        self.live.insert(LiveTensor { shape: spec.shape, dtype: spec.dtype, bytes, origin, label: None })
    }

    pub fn remove(&mut self, key: DefaultKey) {
        if let Some(entry) = self.live.remove(key) {
            self.memory.tensors -= 1;
            self.memory.bytes -= entry.bytes;
        }
    }

    pub fn describe(&mut self, key: DefaultKey, origin: Origin, label: Option<Rc<str>>) {
        let entry = &mut self.live[key];
        (entry.origin, entry.label) = (origin, label);
    }

    pub fn live(&self) -> Vec<LiveTensor> {
        self.live.values().cloned().collect()
    }

    pub fn file_id(&mut self, name: &str) -> u32 {
        let index = self.files.iter().position(|file| &**file == name).unwrap_or_else(|| {
            self.files.push(name.into());
            self.files.len() - 1
        });
        index as u32 + 1
    }

    pub fn file_name(&self, id: u32) -> Option<Rc<str>> {
        self.files.get((id as usize).checked_sub(1)?).cloned()
    }

    pub fn report(&self) -> String {
        let Memory { tensors, bytes, peak_bytes, .. } = self.memory;
        let plural = if tensors == 1 { "" } else { "s" };
        let total = format!("{} in {tensors} tensor{plural}, peak {}", Bytes(bytes), Bytes(peak_bytes));
        total + &self.holders(usize::MAX)
    }

    /// A row for each of the `most` origins that hold the most.
    fn holders(&self, most: usize) -> String {
        let mut by_origin = BTreeMap::<Origin, Vec<&LiveTensor>>::new();
        for entry in self.live.values() {
            by_origin.entry(entry.origin).or_default().push(entry);
        }
        let total = |entries: &[&LiveTensor]| entries.iter().map(|entry| entry.bytes).sum::<usize>();
        let rows = sorted_by(by_origin, |(_, entries)| !total(entries));

        let mut text = String::from(if rows.is_empty() { "" } else { "\n     bytes  tensors  made at" });
        for (origin, entries) in rows.iter().take(most) {
            let file = self.file_name(origin.file);
            let place = file.map_or("(unknown)".into(), |file| format!("{file}:{}", origin.line));
            let _ = write!(text, "\n{:>10}  {:>7}  {place}  ", Bytes(total(entries)), entries.len());
            if let Some(largest) = entries.iter().rev().max_by_key(|entry| entry.bytes) {
                let label = largest.label.as_ref().map(|label| format!("{} ", label.escape_debug()));
                let others = if entries.len() > 1 { ", .." } else { "" };
                let _ =
                    write!(text, "{}{} {}{others}", label.unwrap_or_default(), largest.dtype, largest.shape);
            }
        }
        text
    }

    /// The error for `bytes` that the limit or the device refused.
    pub fn out_of_memory(&self, what: impl fmt::Display, bytes: usize) -> Error {
        let (needed, held) = (Bytes(bytes), Bytes(self.memory.bytes));
        let reason = match self.memory.limit_bytes {
            Some(limit) if !self.has_room_for(bytes) => {
                format!("{held} of the {} limit is in use", Bytes(limit))
            }
            _ => format!("the device refused it, with {held} in use"),
        };
        error!(OutOfMemory, "out of memory: {what} needs {needed}, but {reason}{}", self.holders(5);
            "let go of what is no longer needed, use a smaller batch or model, or allow more memory")
    }
}
