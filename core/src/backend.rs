//! What a device must do: allocate, copy, and run work into memory that it is given.

use alloc::{boxed::Box, vec::Vec};

use crate::{
    DType, Result, Shape, Spec,
    op::{Function, Op},
};

/// A place in a device's memory. Only the device's backend may look behind it.
pub(crate) type Address = *mut u8;

/// Every buffer, and every place in an arena, starts on a multiple of this.
pub(crate) const ALIGNMENT: usize = 64;

pub(crate) trait Backend {
    /// `None` when the device is full. `bytes` is never zero.
    fn allocate(&self, bytes: usize) -> Option<Address>;

    /// # Safety
    /// `address` came from `allocate(bytes)` and is not used again.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// # Safety
    /// `to` has room for `from`.
    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()>;

    /// # Safety
    /// `from` holds as many written bytes as `to` takes.
    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()>;

    /// # Safety
    /// Both ranges are allocated, and they do not overlap.
    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Works out everything that depends only on shapes.
    fn prepare(&self, work: &Work) -> Box<dyn Kernel>;
}

/// Prepared [`Work`], which runs any number of times without allocating.
pub(crate) trait Kernel {
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Fails only for what the shapes could not show, such as an index out of range.
    ///
    /// # Safety
    /// The addresses hold tensors as the `Work` described them, and `scratch` has `scratch_bytes`.
    /// No output overlaps anything else, except as [`Store::overwrites`] says.
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()>;
}

/// One launch on a device.
pub(crate) enum Work {
    /// An operation that is not elementwise.
    Op(Call),
    /// One pass of elementwise arithmetic.
    Formula(Formula),
    /// A product or convolution whose result feeds a formula tile by tile and is never whole.
    /// The inputs are the call's and then the formula's; the outputs are the formula's.
    Fused(Call, Formula),
}

pub(crate) struct Call {
    pub op: Op,
    pub inputs: Vec<Spec>,
    pub outputs: Vec<Spec>,
}

/// Elementwise arithmetic over `len` positions, with any number of inputs and outputs.
#[derive(Default)]
pub(crate) struct Formula {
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
pub(crate) struct Load {
    pub spec: Spec,
    pub over: Shape,
}

impl Load {
    /// Loads that read the same elements in the same order compare equal.
    pub fn new(spec: Spec, over: Shape) -> Self {
        let flat = Shape::new([over.size()]).ok().filter(|_| spec.shape.size() == over.size());
        flat.map_or(Self { spec, over }, |flat| Self { spec: spec.with_shape(flat), over: flat })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Term {
    Input(usize),
    /// The result of the call in [`Work::Fused`].
    Product,
    Constant(f64),
    /// A function of as many earlier terms as it takes. A `bool` is 0 or 1.
    Apply(Function, [usize; 3]),
}

/// An output of a formula.
pub(crate) struct Store {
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
