//! The tensor: a handle to values that never change, and the ways of reading them.

mod dispatch;
mod engine;
mod ext;
mod kernel_cache;
mod methods;
mod random;
pub(crate) mod record;
mod strings;
mod transposed;
mod variable;

use alloc::{rc::Rc, vec, vec::Vec};

pub use dispatch::apply;
pub use engine::{Engine, with_slot};
pub use ext::{EngineExt, TensorExt, VariableExt};
pub use methods::{HostNumber, Operand, binary, binary_assign, set_rows, unary};
pub use random::RandomStream;
use record::{provenance::Provenance, symbol::Symbol};
pub use strings::{copy_rows, host_value, stand_in_for_strings};
pub use variable::{Constraint, Variable};

use crate::{
    device::Buffer,
    dtype::{DType, Element, Number, for_dtype},
    error::Result,
    shape::{Shape, Size, Sizes, Spec, TensorType},
};

/// An array of numbers that never changes. Cloning copies the handle, and the memory is freed
/// when the last handle drops.
///
/// The same methods work on an [input](Engine::input) and what is computed from it, where they add
/// to a model, and inside [`Plan::record`](crate::Plan::record), where they add to the plan.
///
/// ```
/// # use nnscript_engine::prelude::*;
/// let engine = Engine::cpu();
/// let x = engine.tensor([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(x.matmul(&x)?.add(1.0)?.to_vec::<f32>()?, [8.0, 11.0, 16.0, 23.0]);
/// drop(x);
/// assert_eq!(engine.memory().bytes, 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Rc<State>);

#[derive(Clone)]
struct State {
    engine: Engine,
    /// What a tape or a recording knows it by.
    id: u64,
    ty: TensorType,
    storage: Storage,
    mask: Option<Tensor>,
    provenance: Option<Provenance>,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Buffer(Rc<Buffer>),
    Transposed(Rc<transposed::Transposed>),
    /// A value in the program that is being recorded.
    Recorded {
        recording: u64,
        value: usize,
    },
    /// A value that follows from an input, and will be part of whichever programs need it.
    Symbol(Symbol),
    /// Strings, or what stands in for them.
    Host(Rc<dyn core::any::Any>),
}

/// The bytes that pass between the host and the device at a time, when they need converting.
const CHUNK: usize = if cfg!(target_os = "none") {
    1 << 8
} else {
    1 << 16
};

impl Tensor {
    pub(crate) fn new(engine: &Engine, ty: TensorType, storage: Storage) -> Self {
        Self::with_id(engine, engine.new_id(), ty, storage)
    }

    /// The tensor that `buffer`, which has been written, holds.
    pub(crate) fn of_buffer(engine: &Engine, spec: Spec, buffer: impl Into<Rc<Buffer>>) -> Self {
        Self::new(
            engine,
            TensorType::fixed(spec),
            Storage::Buffer(buffer.into()),
        )
    }

    /// Another handle to what a tape may already know as `id`.
    pub(crate) fn with_id(engine: &Engine, id: u64, ty: TensorType, storage: Storage) -> Self {
        let engine = engine.clone();
        Self(Rc::new(State {
            engine,
            id,
            ty,
            storage,
            mask: None,
            provenance: None,
        }))
    }

    /// Whether it has values, and carries nothing beside them.
    fn is_plain(&self) -> bool {
        self.0.mask.is_none()
            && self.0.provenance.is_none()
            && matches!(self.0.storage, Storage::Buffer(_))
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
        self.0.ty.spec()
    }

    /// The sizes of its axes. Only an [input](Engine::input) and what follows from it have
    /// [`OPEN`](crate::OPEN) ones.
    pub fn shape(&self) -> Shape {
        self.0.ty.shape()
    }

    /// The sizes of its axes, in which each open one knows what it stands for.
    pub fn sizes(&self) -> &Sizes {
        &self.0.ty.sizes
    }

    /// The size of `axis`, which can be computed with even if it is open.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let x = Engine::cpu().input([OPEN], DType::F32)?;
    /// let mean = x.reduce(nnscript_engine::Reduction::Sum, [1], false)?.div(x.size_of(1)?)?;
    /// assert_eq!(mean.shape(), [OPEN]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn size_of(&self, axis: isize) -> Result<Size> {
        Ok(self.sizes().get(self.shape().axis(axis)?))
    }

    /// Whether it is an [input](Engine::input) or computed from one, and so has no values.
    pub fn is_symbolic(&self) -> bool {
        matches!(self.storage(), Storage::Symbol(_))
    }

    /// Which of its steps are real rather than padding: `bool`, with the shape of its leading axes.
    pub fn mask(&self) -> Option<&Self> {
        self.0.mask.as_ref()
    }

    /// The same tensor with another [`mask`](Self::mask). Operations neither heed nor keep it.
    #[must_use]
    pub fn with_mask(&self, mask: Option<&Self>) -> Self {
        if mask.is_none() && self.mask().is_none() {
            return self.clone();
        }
        // A mask of a mask would let a chain of them grow without end.
        let mask = mask.map(|mask| mask.with_mask(None));
        if self.is_symbolic() || mask.as_ref().is_some_and(Self::is_symbolic) {
            return record::symbol::with_mask(self, mask);
        }
        self.carrying(mask)
    }

    fn carrying(&self, mask: Option<Self>) -> Self {
        Self(Rc::new(State {
            mask,
            ..State::clone(&self.0)
        }))
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.ty.dtype
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.ty.shape().rank()
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.0.ty.shape().size()
    }

    /// The only element, whatever its type.
    pub fn item(&self) -> Result<f64> {
        self.buffer()?;
        ensure!(
            self.size() == 1,
            Shape,
            "item needs a tensor of one element, but the shape is {}",
            self.shape();
            "index it or reduce it first"
        );
        self.element(0)
    }

    /// The elements in row-major order, converted as [`astype`](Self::astype) would.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return self.read_as(T::from_f64);
        }
        let mut values = self.room_for_values()?;
        let mut part = vec![T::from_f64(0.0); self.size().min(CHUNK / size_of::<T>())];
        self.for_each_chunk(|chunk| {
            T::read_all(chunk, &mut part);
            values.extend_from_slice(&part[..chunk.len() / size_of::<T>()]);
            Ok(())
        })?;
        Ok(values)
    }

    /// The elements in row-major order as `f64`, which holds every type exactly.
    pub fn to_f64_vec(&self) -> Result<Vec<f64>> {
        self.read_as(|value| value)
    }

    /// The elements as little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let buffer = self.buffer()?;
        let mut bytes = Vec::new();
        ensure!(
            bytes.try_reserve_exact(buffer.bytes).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a copy of a tensor of shape {}",
            self.shape()
        );
        bytes.resize(buffer.bytes, 0);
        buffer.read(0, &mut bytes).map(|()| bytes)
    }

    /// Shows the little-endian bytes to `visit`, some whole elements at a time, without copying
    /// them all.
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

    fn read_as<T>(&self, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
        let mut values = self.room_for_values()?;
        self.for_each_value(|value| values.push(convert(value)))
            .map(|()| values)
    }

    fn room_for_values<T>(&self) -> Result<Vec<T>> {
        self.buffer()?;
        let mut values = Vec::new();
        ensure!(
            values.try_reserve_exact(self.size()).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a copy of a tensor of shape {}",
            self.shape()
        );
        Ok(values)
    }

    fn element(&self, index: usize) -> Result<f64> {
        let bytes = &mut [0; 4][..self.dtype().size()];
        self.buffer()?.read(index * bytes.len(), bytes)?;
        Ok(for_dtype!(self.dtype(), E => E::read(bytes).to_f64()))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.0.storage
    }

    pub(crate) fn buffer(&self) -> Result<&Rc<Buffer>> {
        let spec = self.spec();
        match self.storage() {
            Storage::Buffer(buffer) => Ok(buffer),
            Storage::Transposed(transposed) => transposed.buffer(self),
            Storage::Host(_) => bail!(
             Argument,
             "this {spec} tensor has strings, where numbers are needed";
             "turn them into numbers first, with TextVectorization or StringLookup"
            ),
            Storage::Recorded { .. } => bail!(
                Argument,
                "this {spec} tensor is part of a recorded plan and has no values";
                "return it from the recorded function and read it after the call, and use where \
                 in place of if"
            ),
            Storage::Symbol(_) if self.engine().is_tracing() => bail!(
                Argument,
                "this {spec} tensor stands for a model's future data and has no values";
                "a custom function is recorded once, so it cannot read its arguments, weights or \
                 random numbers; compute with them as tensors, and use where in place of if"
            ),
            Storage::Symbol(_) => bail!(
                Argument,
                "this {spec} tensor stands for a model's future data and has no values";
                "make a Model that ends in it, and call predict"
            ),
        }
    }
}
