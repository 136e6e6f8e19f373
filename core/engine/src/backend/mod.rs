//! What a device must do: allocate, copy, and run work into memory that it is given.

// Other crates reach all this only through the hidden `device` module.
#![allow(missing_docs)]

use alloc::{boxed::Box, vec::Vec};

use crate::{
    DType, Error, Result, Shape, Spec,
    op::{Function, Op},
};

/// What a backend in another crate needs. It is not stable: such a crate depends on one exact version.
pub mod device {
    pub use super::{Address, Backend, Call, Fault, Formula, Kernel, Load, Replay, Store, Term, Work};
    use crate::{Engine, Result, Shape, Tensor, Window};
    pub use crate::{
        observe::{Label, Observation, observe},
        scope::{Phase, Scope},
    };

    /// The operations.
    pub mod op {
        pub use crate::op::*;
    }

    /// An engine that computes on `backend`.
    pub fn engine(backend: impl Backend + 'static) -> Engine {
        Engine::new(alloc::boxed::Box::new(backend))
    }

    /// Runs one operation, so that a backend's tests can reach each on its own.
    pub fn apply(
        engine: &Engine,
        op: impl Into<op::Op>,
        inputs: &[&Tensor],
    ) -> Result<alloc::vec::Vec<Tensor>> {
        engine.apply_all(op, inputs)
    }

    /// Whether an engine's tensors are in the host's heap.
    pub fn is_on_heap(engine: &Engine) -> bool {
        engine.0.backend.capacity() == usize::MAX
    }

    /// Tells an engine how to learn what the host has free, so that a fit which the system would kill is refused.
    pub fn probe_heap_with(engine: &Engine, free_bytes: fn() -> Option<usize>) {
        engine.0.heap_probe.set(Some(free_bytes));
    }

    /// The numbers of elements before, within and after `axes`.
    pub fn around(shape: &Shape, axes: core::ops::Range<usize>) -> [usize; 3] {
        shape.around(axes)
    }

    /// The distance between neighbours on each axis of `over`, when `shape` is broadcast to it.
    pub fn strides_over(shape: &Shape, over: &[usize]) -> alloc::vec::Vec<usize> {
        shape.strides_over(over)
    }

    /// How a window moves along one axis of an image.
    #[derive(Clone, Copy)]
    pub struct Slide {
        /// The image's pixels.
        pub len: usize,
        pub taps: usize,
        pub stride: usize,
        pub dilation: usize,
        pub positions: usize,
        /// The pixels by which the first position sticks out.
        pub overhang: usize,
    }

    /// How `window` moves down and across `images`.
    pub fn slides(window: &Window, images: &Shape) -> [Slide; 2] {
        [0, 1].map(|axis| {
            let (len, taps) = (images[1 + axis], window.size[axis]);
            let (positions, overhang) = window.place(axis, len);
            Slide {
                len,
                taps,
                stride: window.strides[axis],
                dilation: window.dilation[axis],
                positions,
                overhang,
            }
        })
    }
}

/// A place in a device's memory. Only the device's backend may look behind it.
pub type Address = *mut u8;

/// Every buffer, and every place in an arena, starts on a multiple of this.
pub const ALIGNMENT: usize = 64;

pub trait Backend {
    /// `None` when the device is full. `bytes` is never zero.
    fn allocate(&self, bytes: usize) -> Option<Address>;

    /// Memory of the host that kernels can also use, though slowly, if the device has its own.
    fn allocate_on_host(&self, _bytes: usize, _host_free: Option<usize>) -> Option<Address> {
        None
    }

    /// The size of the device's own memory.
    fn capacity(&self) -> usize {
        usize::MAX
    }

    /// How much of that is free. `None` says that its memory is the host's heap.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// # Safety
    /// `address` came from allocating `bytes`, and is not used again.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// # Safety
    /// `to` has room for `from`.
    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()>;

    /// Fails as [`finish`](Self::finish) does.
    ///
    /// # Safety
    /// `from` holds as many written bytes as `to` takes.
    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()>;

    /// # Safety
    /// Both ranges are allocated, and they do not overlap.
    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Works out everything that depends only on shapes.
    fn prepare(&self, work: &Work) -> Box<dyn Kernel>;

    /// What runs one plan's kernels, if the device has a better way than one by one.
    fn replay(&self) -> Option<Box<dyn Replay>> {
        None
    }

    /// Waits for the device, and reports, once, any [`Fault`] that a [`Replay`] has met.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// Runs a plan without waiting for it. After a [`Fault`], no plan's formula stores anything until
/// the fault has been reported, so the weights stay as that step found them.
pub trait Replay {
    /// Has the effect of `kernels`, which it may or may not call.
    ///
    /// # Safety
    /// `kernels` only runs kernels, the same ones every time, and on the same memory whenever
    /// `addresses` and `arena` are the same.
    unsafe fn run(
        &mut self,
        addresses: &[Address],
        arena: Address,
        kernels: &dyn Fn() -> Result<()>,
    ) -> Result<()>;
}

/// What a kernel can find wrong with its operands' values.
#[derive(Clone, Copy)]
pub enum Fault {
    Index { value: f64, len: usize },
    Id { value: f64, len: usize },
    Label { value: f64, len: usize },
    Rows { first: usize, count: usize, len: usize },
    Sum,
    RunningSum,
    Arithmetic,
}

impl Fault {
    pub fn error(self) -> Error {
        match self {
            Fault::Index { value, .. } if value != libm::floor(value) => {
                error!(Argument, "indices must be whole numbers, not {}", value as f32)
            }
            Fault::Index { value, len } => {
                error!(Argument, "index {value} is out of range for an axis of size {len}")
            }
            Fault::Id { value, len } => {
                error!(Argument, "{} is not an id for a table of {len} rows", value as f32;
                "ids are whole numbers from 0, and an Embedding's input_dim must be above the largest")
            }
            Fault::Label { value, len } => {
                error!(Argument, "{} is not a class id for {len} classes", value as f32;
                "class ids are whole numbers from 0 to {}; check the labels and the number of outputs", len - 1)
            }
            Fault::Rows { first, count, len } => {
                error!(Argument, "there are not {count} rows from row {first} on, as there are {len} in all")
            }
            Fault::Sum => {
                error!(Argument, "the sum does not fit in int32"; "use mean, or astype(\"float32\") first")
            }
            Fault::RunningSum => {
                error!(Argument, "the running sum does not fit in int32"; "use astype(\"float32\") first")
            }
            Fault::Arithmetic => {
                error!(Argument, "the result of this arithmetic does not fit in int32"; "use astype(\"float32\") first")
            }
        }
    }
}

/// Prepared [`Work`], which runs any number of times without allocating.
pub trait Kernel {
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The threads that each have an equal share of that scratch to themselves, if it is so divided.
    fn scratch_shares(&self) -> usize {
        1
    }

    /// Has those shares start this many bytes apart, which is at least the size of one.
    fn space_shares(&mut self, _bytes: usize) {}

    /// Fails only for a [`Fault`], which the shapes could not show, or because the device does.
    ///
    /// # Safety
    /// The addresses hold tensors as the `Work` described them, and `scratch` has `scratch_bytes`.
    /// No output overlaps anything else, except as [`Store::overwrites`] says.
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()>;
}

/// One launch on a device.
#[derive(Clone)]
pub enum Work {
    /// An operation that is not elementwise.
    Op(Call),
    /// One pass of elementwise arithmetic.
    Formula(Formula),
    /// A product or convolution whose result feeds a formula tile by tile and is never whole.
    /// The inputs are the call's and then the formula's; the outputs are the formula's.
    Fused(Call, Formula),
}

#[derive(Clone)]
pub struct Call {
    pub op: Op,
    pub inputs: Vec<Spec>,
    pub outputs: Vec<Spec>,
}

/// Elementwise arithmetic over `len` positions, with any number of inputs and outputs.
#[derive(Clone, Default)]
pub struct Formula {
    pub len: usize,
    pub inputs: Vec<Load>,
    /// Each term uses only earlier ones.
    pub terms: Vec<Term>,
    pub outputs: Vec<Store>,
    /// The terms are `int32` arithmetic, which `f32` could not hold.
    pub integer: bool,
}

impl Formula {
    /// Bounds on one formula, so that a kernel can keep it in fixed space.
    pub const MAX_TERMS: usize = 40;
    pub const MAX_OUTPUTS: usize = 8;

    pub fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    pub fn load(&mut self, load: Load) -> usize {
        self.inputs.push(load);
        self.push(Term::Input(self.inputs.len() - 1))
    }
}

/// An input of a formula: a tensor broadcast to `over`, whose size is the formula's `len`.
#[derive(Clone, Copy, PartialEq)]
pub struct Load {
    pub spec: Spec,
    pub over: Shape,
}

impl Load {
    /// Loads that read the same elements in the same order compare equal.
    pub fn new(spec: Spec, over: Shape) -> Self {
        let flat = over.flat();
        if spec.shape.size() == flat[0] {
            Self { spec: spec.with_shape(flat), over: flat }
        } else {
            Self { spec, over }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Term {
    Input(usize),
    /// The result of the call in [`Work::Fused`].
    Product,
    Constant(f64),
    /// A function of as many earlier terms as it takes. A `bool` is 0 or 1.
    Apply(Function, [usize; 3]),
}

/// An output of a formula.
#[derive(Clone)]
pub struct Store {
    pub term: usize,
    pub dtype: DType,
    /// The input, never a broadcast one, that is the same memory as this output.
    pub overwrites: Option<usize>,
}

impl Work {
    /// The work of one operation on its own.
    pub fn single(op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Self {
        if !op.is_elementwise() {
            return Self::Op(Call { op: op.clone(), inputs: inputs.into(), outputs: outputs.into() });
        }
        let Spec { shape: over, dtype } = outputs[0];
        let mut formula = Formula { len: over.size(), ..Formula::default() };
        let arguments: Vec<usize> = inputs.iter().map(|&spec| formula.load(Load::new(spec, over))).collect();
        let term = op.write_terms(&mut formula, inputs, &arguments);
        formula.integer = op.is_integer(inputs, dtype);
        formula.outputs.push(Store { term, dtype, overwrites: None });
        Self::Formula(formula)
    }
}
