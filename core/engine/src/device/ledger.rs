//! The owner of an engine's allocations, and its exact account of them: how many, how large, and
//! who made them.

use alloc::{collections::BTreeMap, format, rc::Rc, string::String, vec::Vec};
use core::fmt::{self, Write};

use slotmap::{DefaultKey, SlotMap};

use crate::{
    backend::Address,
    collect::sorted_by,
    dtype::DType,
    error::Error,
    shape::{Shape, Spec},
};

/// The place in the host's program that made a buffer. The default is "unknown".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
            size /= 1000.0;
            unit = units.next();
        }
        f.pad(&unit.map_or_else(|| format!("{size} B"), |unit| format!("{size:.1} {unit}")))
    }
}

/// Where an allocation is.
#[derive(Clone, Copy)]
pub(crate) enum Home {
    Device(Address),
    /// The memory of a device's host, from which kernels read just the rows that they need.
    Host(Address),
}

impl Home {
    pub fn address(self) -> Address {
        let (Self::Device(address) | Self::Host(address)) = self;
        address
    }
}

/// Its fields are laid flat, which keeps an entry small.
struct Allocation {
    address: Address,
    is_on_host: bool,
    shape: Shape,
    dtype: DType,
    origin: Origin,
    label: Option<Rc<str>>,
}

impl Allocation {
    fn home(&self) -> Home {
        if self.is_on_host {
            Home::Host(self.address)
        } else {
            Home::Device(self.address)
        }
    }

    fn bytes(&self) -> usize {
        Spec {
            shape: self.shape,
            dtype: self.dtype,
        }
        .bytes()
    }
}

/// A buffer's page, and its entry there.
pub(crate) type Key = (usize, DefaultKey);

/// A slotmap never shrinks, so the entries are kept in pages, and all but the first go when they
/// empty.
const PAGE: usize = 1000;

#[derive(Default)]
pub(crate) struct Ledger {
    pages: Vec<SlotMap<DefaultKey, Allocation>>,
    /// No earlier page has room.
    open_page: usize,
    pub memory: Memory,
    /// The name of file `n` is at `n - 1`.
    files: Vec<Rc<str>>,
}

impl Ledger {
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.memory
            .limit_bytes
            .is_none_or(|limit| bytes <= limit.saturating_sub(self.memory.bytes))
    }

    pub fn enter(&mut self, spec: Spec, origin: Origin, home: Home) -> Key {
        let bytes = spec.bytes();
        let memory = &mut self.memory;
        memory.tensors += 1;
        memory.bytes += bytes;
        memory.peak_bytes = memory.peak_bytes.max(memory.bytes);
        while self
            .pages
            .get(self.open_page)
            .is_some_and(|page| page.len() == PAGE)
        {
            self.open_page += 1;
        }
        if self.open_page == self.pages.len() {
            self.pages.push(SlotMap::new());
        }
        let allocation = Allocation {
            address: home.address(),
            is_on_host: matches!(home, Home::Host(_)),
            shape: spec.shape,
            dtype: spec.dtype,
            origin,
            label: None,
        };
        (
            self.open_page,
            self.pages[self.open_page].insert(allocation),
        )
    }

    pub fn home(&self, (page, key): Key) -> Home {
        self.pages[page][key].home()
    }

    /// Gives the home that the entry had, for the caller to free.
    pub fn rehome(&mut self, (page, key): Key, home: Home) -> Home {
        let entry = &mut self.pages[page][key];
        let before = entry.home();
        entry.address = home.address();
        entry.is_on_host = matches!(home, Home::Host(_));
        before
    }

    /// Gives the entry's home, for the caller to free, and its origin.
    pub fn remove(&mut self, (page, key): Key) -> (Home, Origin) {
        let entry = self.pages[page]
            .remove(key)
            .expect("a buffer is dropped once");
        self.memory.tensors -= 1;
        self.memory.bytes -= entry.bytes();
        self.open_page = self.open_page.min(page);
        if page > 0 && self.pages[page].is_empty() {
            self.pages[page] = SlotMap::new();
            while self.pages.len() > 1 && self.pages.pop_if(|page| page.is_empty()).is_some() {}
            self.open_page = self.open_page.min(self.pages.len());
        }
        (entry.home(), entry.origin)
    }

    /// Gives the origin that the entry had.
    pub fn describe(&mut self, (page, key): Key, origin: Origin, label: Option<Rc<str>>) -> Origin {
        let entry = &mut self.pages[page][key];
        entry.label = label;
        core::mem::replace(&mut entry.origin, origin)
    }

    pub fn live(&self) -> Vec<LiveTensor> {
        let describe = |entry: &Allocation| LiveTensor {
            shape: entry.shape,
            dtype: entry.dtype,
            bytes: entry.bytes(),
            origin: entry.origin,
            label: entry.label.clone(),
        };
        self.entries().map(describe).collect()
    }

    fn entries(&self) -> impl Iterator<Item = &Allocation> {
        self.pages.iter().flat_map(SlotMap::values)
    }

    pub fn file_id(&mut self, name: &str) -> u32 {
        let index = self
            .files
            .iter()
            .position(|file| &**file == name)
            .unwrap_or_else(|| {
                self.files.push(name.into());
                self.files.len() - 1
            });
        index as u32 + 1
    }

    pub fn file_name(&self, id: u32) -> Option<Rc<str>> {
        self.files.get((id as usize).checked_sub(1)?).cloned()
    }

    pub fn report(&self) -> String {
        let Memory {
            tensors,
            bytes,
            peak_bytes,
            ..
        } = self.memory;
        let plural = if tensors == 1 { "" } else { "s" };
        let total = format!(
            "{} in {tensors} tensor{plural}, peak {}",
            Bytes(bytes),
            Bytes(peak_bytes)
        );
        total + &self.holders(usize::MAX)
    }

    pub fn largest_holders(&self) -> String {
        self.holders(5)
    }

    /// A row for each of the `most` origins that hold the most.
    fn holders(&self, most: usize) -> String {
        let mut by_origin = BTreeMap::<Origin, Vec<&Allocation>>::new();
        for entry in self.entries() {
            by_origin.entry(entry.origin).or_default().push(entry);
        }
        let total =
            |entries: &[&Allocation]| entries.iter().map(|entry| entry.bytes()).sum::<usize>();
        let rows = sorted_by(by_origin, |(_, entries)| !total(entries));

        let mut text = String::from(if rows.is_empty() {
            ""
        } else {
            "\n     bytes  tensors  made at"
        });
        for (origin, entries) in rows.iter().take(most) {
            let file = self.file_name(origin.file);
            let place = file.map_or("(unknown)".into(), |file| format!("{file}:{}", origin.line));
            let _ = write!(
                text,
                "\n{:>10}  {:>7}  {place}  ",
                Bytes(total(entries)),
                entries.len()
            );
            if let Some(largest) = entries.iter().rev().max_by_key(|entry| entry.bytes()) {
                let label = largest
                    .label
                    .as_ref()
                    .map(|label| format!("{} ", label.escape_debug()));
                let others = if entries.len() > 1 { ", .." } else { "" };
                let _ = write!(
                    text,
                    "{}{} {}{others}",
                    label.unwrap_or_default(),
                    largest.dtype,
                    largest.shape
                );
            }
        }
        text
    }

    /// The error for `bytes` that the limit or the device refused.
    pub fn out_of_memory(&self, what: impl fmt::Display, bytes: usize) -> Error {
        let needed = Bytes(bytes);
        let held = Bytes(self.memory.bytes);
        let reason = match self.memory.limit_bytes {
            Some(limit) if !self.has_room_for(bytes) => {
                format!("{held} of the {} limit is in use", Bytes(limit))
            }
            _ => format!("the device refused it, with {held} in use"),
        };
        error!(
            OutOfMemory,
            "out of memory: {what} needs {needed}, but {reason}{}",
            self.largest_holders();
            "let go of what is no longer needed, use a smaller batch or model, or allow more \
             memory"
        )
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::{ErrorKind, Result, Tensor, Variable, testing::*};

    /// What the ledger should say: a buffer lives while a handle shares it.
    #[derive(Default)]
    struct Books {
        live: Vec<alloc::rc::Weak<(usize, u32)>>,
        peak: usize,
    }

    type Share = Rc<(usize, u32)>;

    impl Books {
        /// Each buffer's size and line.
        fn entries(&self) -> Vec<(usize, u32)> {
            let mut entries: Vec<_> = self
                .live
                .iter()
                .filter_map(|entry| Some(*entry.upgrade()?))
                .collect();
            entries.sort_unstable();
            entries
        }

        fn bytes(&self) -> usize {
            self.entries().iter().map(|(bytes, _)| bytes).sum()
        }

        /// Enters what an operation allocated, or checks that it was refused with good reason.
        fn enter<T>(
            &mut self,
            result: Result<T>,
            bytes: usize,
            line: u32,
            limit: usize,
        ) -> Option<(T, Share)> {
            let fits = self.bytes() + bytes <= limit;
            assert_eq!(
                result.as_ref().err().map(Error::kind),
                (!fits).then_some(ErrorKind::OutOfMemory)
            );
            let made = (result.ok()?, Rc::new((bytes, line)));
            self.live.push(Rc::downgrade(&made.1));
            self.peak = self.peak.max(self.bytes());
            Some(made)
        }
    }

    #[test]
    fn random_programs_agree_with_a_simple_model_of_the_ledger() -> Result<()> {
        for seed in 0..100 {
            let engine = engine();
            let mut rng = Rng::new(seed);
            let mut books = Books::default();
            let mut tensors = Vec::<(Tensor, Share)>::new();
            let mut variables = Vec::<(Variable, Share)>::new();
            let limit = rng.pick(&[1000, 4000, usize::MAX]);
            engine.set_memory_limit(Some(limit));
            for line in 1..300 {
                engine.set_origin(Origin { file: 0, line });
                let len = rng.below(100);
                let dtype = rng.pick(&[DType::F32, DType::F16, DType::I32]);
                let Some(index) =
                    (!tensors.is_empty() && rng.below(6) > 0).then(|| rng.below(tensors.len()))
                else {
                    tensors.extend(books.enter(
                        engine.ones([len], dtype),
                        len * dtype.size(),
                        line,
                        limit,
                    ));
                    continue;
                };
                let x = tensors[index].0.clone();
                let bytes = tensors[index].1.0;
                let variable = variables
                    .iter()
                    .position(|(variable, _)| variable.spec() == x.spec());
                match (rng.below(10), variable) {
                    (0, _) => tensors.push((x.reshape([-1])?, tensors[index].1.clone())),
                    (1, _) => tensors.extend(books.enter(x.abs(), bytes, line, limit)),
                    (2, _) if x.size() > 1 => tensors.extend(books.enter(
                        x.slice(0, 1..),
                        bytes - x.dtype().size(),
                        line,
                        limit,
                    )),
                    (3, _) => tensors.extend(books.enter(
                        Tensor::concatenate(&vec![x; 2], 0),
                        2 * bytes,
                        line,
                        limit,
                    )),
                    (4, None) => {
                        variables.extend(books.enter(Variable::new(&x), bytes, line, limit))
                    }
                    (4, Some(at)) => {
                        tensors.push((variables[at].0.value()?, variables[at].1.clone()))
                    }
                    (5, Some(at)) if Rc::strong_count(&variables[at].1) == 1 => {
                        variables[at].0.assign(&x)?
                    }
                    (5, Some(at)) => {
                        let (variable, share) = &mut variables[at];
                        if let Some(((), copy)) =
                            books.enter(variable.assign(&x), bytes, share.1, limit)
                        {
                            *share = copy;
                        }
                    }
                    (6, Some(at)) => drop(variables.swap_remove(at)),
                    _ => drop((x, tensors.swap_remove(index))),
                }
            }
            let mut live: Vec<_> = engine
                .live_tensors()
                .iter()
                .map(|entry| (entry.bytes, entry.origin.line))
                .collect();
            live.sort_unstable();
            let Memory {
                tensors: count,
                bytes,
                peak_bytes,
                ..
            } = engine.memory();
            assert_eq!(live, books.entries(), "seed {seed}");
            assert_eq!(
                (count, bytes, peak_bytes),
                (live.len(), books.bytes(), books.peak),
                "seed {seed}"
            );
        }
        Ok(())
    }

    #[test]
    fn the_ledger_shrinks_again_after_a_crowd() -> Result<()> {
        let mut ledger = Ledger::default();
        let spec = Spec::new([1], DType::U8)?;
        let nowhere = Home::Device(core::ptr::null_mut());
        let keys: Vec<_> = (0..5 * PAGE)
            .map(|_| ledger.enter(spec, Origin::default(), nowhere))
            .collect();
        keys[1..5 * PAGE - 1]
            .iter()
            .for_each(|&key| _ = ledger.remove(key));
        let room = |ledger: &Ledger| {
            ledger
                .pages
                .iter()
                .filter(|page| page.capacity() > 10)
                .count()
        };
        assert_eq!((ledger.live().len(), room(&ledger)), (2, 2));
        ledger.remove(keys[5 * PAGE - 1]);
        assert_eq!(
            (
                ledger.pages.len(),
                ledger.enter(spec, Origin::default(), nowhere).0
            ),
            (1, 0)
        );
        Ok(())
    }
}
