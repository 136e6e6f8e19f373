//! The tensor: a handle to values that never change, and the ways of reading them.

mod arrange;
mod compute;
mod create;
mod display;
mod network;
mod reduce;

use alloc::{rc::Rc, vec, vec::Vec};

pub use compute::Operand;

use crate::{
    DType, Element, Engine, Result, Shape, Spec,
    buffer::Buffer,
    dtype::{Number, for_dtype},
    op::Op,
};

/// An array of numbers that never changes. Cloning copies the handle, and the memory is freed
/// when the last handle drops.
///
/// The same methods work on a model's input and what is computed from it, where they add to the
/// model, and inside [`Plan::record`](crate::Plan::record), where they add to the plan.
///
/// ```
/// # use nnscript_core::prelude::*;
/// let engine = Engine::cpu();
/// let x = engine.tensor([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(x.matmul(&x)?.add(1.0)?.to_vec::<f32>()?, [8.0, 11.0, 16.0, 23.0]);
/// drop(x);
/// assert_eq!(engine.memory().bytes, 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Rc<State>);

struct State {
    engine: Engine,
    /// What a tape or a recording knows it by.
    id: u64,
    spec: Spec,
    storage: Storage,
    #[cfg(feature = "nn")]
    notes: crate::nn::Notes,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Buffer(Rc<Buffer>),
    /// A value in the program that is being recorded.
    Recorded {
        recording: u64,
        value: usize,
    },
    /// A node of a model's graph.
    #[cfg(feature = "nn")]
    Symbol(crate::nn::symbol::Symbol),
}

/// The bytes that pass between the host and the device at a time, when they need converting.
const CHUNK: usize = if cfg!(target_os = "none") { 1 << 8 } else { 1 << 16 };

impl Tensor {
    pub(crate) fn new(engine: &Engine, spec: Spec, storage: Storage) -> Self {
        Self::with_id(engine, engine.new_id(), spec, storage)
    }

    /// Another handle to what a tape may already know as `id`.
    pub(crate) fn with_id(engine: &Engine, id: u64, spec: Spec, storage: Storage) -> Self {
        Self(Rc::new(State {
            engine: engine.clone(),
            id,
            spec,
            storage,
            #[cfg(feature = "nn")]
            notes: Default::default(),
        }))
    }

    /// Whether it has values, and layers have left no note on it.
    fn is_plain(&self) -> bool {
        #[cfg(feature = "nn")]
        if self.0.notes.mask.is_some() || self.0.notes.lineage.is_some() {
            return false;
        }
        matches!(self.0.storage, Storage::Buffer(_))
    }

    fn is_only_handle(&self) -> bool {
        let is_only = |buffer| Rc::strong_count(buffer) == 1;
        Rc::strong_count(&self.0) == 1
            && Rc::weak_count(&self.0) == 0
            && matches!(&self.0.storage, Storage::Buffer(buffer) if is_only(buffer))
    }

    /// The engine that it lives on.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Its shape and type.
    pub fn spec(&self) -> Spec {
        self.0.spec
    }

    /// The sizes of its axes. Only a model's input and what follows from it have [`OPEN`](crate::OPEN) ones.
    pub fn shape(&self) -> Shape {
        self.0.spec.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.spec.dtype
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.spec.shape.rank()
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.0.spec.shape.size()
    }

    /// The only element, whatever its type.
    pub fn item(&self) -> Result<f64> {
        self.buffer()?;
        ensure!(self.size() == 1, Shape, "item needs a tensor of one element, but the shape is {}", self.shape();
            "index it or reduce it first");
        self.element(0)
    }

    /// The elements in row-major order, converted as [`astype`](Self::astype) would.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read_as(T::from_f64)
    }

    /// The elements in row-major order as `f64`, which holds every type exactly.
    pub fn to_f64_vec(&self) -> Result<Vec<f64>> {
        self.read_as(|value| value)
    }

    /// The elements as little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (buffer, mut bytes) = (self.buffer()?, Vec::new());
        ensure!(
            bytes.try_reserve_exact(buffer.bytes).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a copy of a tensor of shape {}",
            self.shape()
        );
        bytes.resize(buffer.bytes, 0);
        buffer.read(0, &mut bytes).map(|()| bytes)
    }

    /// Shows the little-endian bytes to `visit`, some whole elements at a time, without copying them all.
    pub fn for_each_chunk(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let buffer = self.buffer()?;
        let mut chunk = vec![0; CHUNK.min(buffer.bytes)];
        for offset in (0..buffer.bytes).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min(buffer.bytes - offset)];
            buffer.read(offset, chunk)?;
            visit(chunk)?;
        }
        Ok(())
    }

    /// Shows each element to `visit`, in row-major order.
    pub(crate) fn for_each_value(&self, mut visit: impl FnMut(f64)) -> Result<()> {
        self.for_each_chunk(|chunk| {
            let elements = chunk.chunks_exact(self.dtype().size());
            for_dtype!(self.dtype(), E => elements.for_each(|bytes| visit(E::read(bytes).to_f64())));
            Ok(())
        })
    }

    fn read_as<T>(&self, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
        self.buffer()?;
        let mut values = Vec::new();
        ensure!(
            values.try_reserve_exact(self.size()).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a copy of a tensor of shape {}",
            self.shape()
        );
        self.for_each_value(|value| values.push(convert(value))).map(|()| values)
    }

    fn element(&self, index: usize) -> Result<f64> {
        let bytes = &mut [0; 4][..self.dtype().size()];
        self.buffer()?.read(index * bytes.len(), bytes)?;
        Ok(for_dtype!(self.dtype(), E => E::read(bytes).to_f64()))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.0.storage
    }

    pub(crate) fn buffer(&self) -> Result<&Rc<Buffer>> {
        match self.storage() {
            Storage::Buffer(buffer) => Ok(buffer),
            Storage::Recorded { .. } => {
                bail!(Argument, "this {} tensor is part of a recorded plan and has no values", self.spec();
                    "return it from the recorded function, and read it once the plan has run")
            }
            #[cfg(feature = "nn")]
            Storage::Symbol(_) => {
                bail!(Argument, "this {} tensor stands for a model's future data and has no values", self.spec();
                    "make a Model that ends in it, and call predict")
            }
        }
    }

    pub(crate) fn apply(&self, op: impl Into<Op>) -> Result<Self> {
        self.engine().apply(op, &[self])
    }

    pub(crate) fn apply_with(&self, op: impl Into<Op>, others: &[&Self]) -> Result<Self> {
        self.engine().apply(op, &[&[self], others].concat())
    }
}

#[cfg(feature = "nn")]
impl Tensor {
    /// Whether it is a model's input or computed from one, and so has no values.
    pub fn is_symbolic(&self) -> bool {
        matches!(self.storage(), Storage::Symbol(_))
    }

    /// Fails with the first row that has a NaN or an infinity. `name` is what the user calls the tensor.
    pub(crate) fn check_finite(&self, name: impl core::fmt::Display) -> Result<()> {
        if !self.dtype().is_float()
            || self.size() == 0
            || self.rank() == 0
            || self.mean()?.item()?.is_finite()
        {
            return Ok(());
        }
        // A mean can also overflow, so a suspect row is read to make sure.
        let means = self.reduce(crate::Reduction::Mean, &self.axes()[1..], false)?.to_f64_vec()?;
        for row in (0..means.len()).filter(|&row| !means[row].is_finite()) {
            if let Some(value) =
                self.index(0, row as isize)?.to_f64_vec()?.into_iter().find(|value| !value.is_finite())
            {
                bail!(Argument, "{name} has {value} in row {row}, counting from 0"; "drop that row or fill in the value, as drop_missing and fill_missing do");
            }
        }
        Ok(())
    }

    pub(crate) fn notes(&self) -> &crate::nn::Notes {
        &self.0.notes
    }

    /// The same tensor to a tape, with other notes.
    pub(crate) fn with_notes(&self, notes: crate::nn::Notes) -> Self {
        let State { engine, id, spec, storage, .. } = &*self.0;
        Self(Rc::new(State { engine: engine.clone(), id: *id, spec: *spec, storage: storage.clone(), notes }))
    }

    /// A handle that does not keep it alive.
    pub(crate) fn downgrade(&self) -> impl Fn() -> Option<Self> + use<> {
        let weak = Rc::downgrade(&self.0);
        move || weak.upgrade().map(Self)
    }
}
