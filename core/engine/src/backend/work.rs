//! What a back end is asked to run: an operation, a fused elementwise kernel, or one after the
//! other.

use alloc::vec::Vec;

use crate::{
    dtype::DType,
    op::{Binary, Concatenate, Elementwise, Function, Op},
    shape::{Shape, Spec},
};

/// One launch on a device.
#[derive(Clone)]
pub enum Work {
    /// An operation that is not elementwise.
    Op(OpCall),
    /// One pass of elementwise arithmetic.
    Elementwise(Fusion),
    /// A matmul or a convolution whose result feeds an epilogue tile by tile, and is never whole.
    /// The inputs are the operation's and then the epilogue's. The outputs are the epilogue's.
    WithEpilogue(OpCall, Fusion),
}

/// An operation that has a kernel of its own, on operands that its shape rule has accepted.
#[derive(Clone)]
#[non_exhaustive]
pub struct OpCall {
    /// The operation. None of its sizes is open.
    pub op: Op,
    /// What it reads.
    pub inputs: Vec<Spec>,
    /// What it writes.
    pub outputs: Vec<Spec>,
    /// Whether a matmul inside it may round `float32` operands to `bfloat16`.
    pub is_mixed_precision: bool,
    /// Whether its output is the same memory as its first input. Only [`PutRows`](crate::op::PutRows) is run so.
    pub is_in_place: bool,
}

impl OpCall {
    pub(crate) fn new(op: &Op, inputs: Vec<Spec>, outputs: Vec<Spec>) -> Self {
        // A device only joins the parts of an all-reduce. The sum passes through the host.
        let op = if matches!(op, Op::AllReduce(_)) {
            Concatenate(0).into()
        } else {
            op.clone()
        };
        Self {
            op,
            inputs,
            outputs,
            is_mixed_precision: false,
            is_in_place: false,
        }
    }
}

/// Elementwise operations fused into one pass, with any number of inputs and outputs.
#[derive(Clone, Default)]
pub struct Fusion {
    /// The number of positions.
    pub len: usize,
    /// What it reads.
    pub inputs: Vec<Load>,
    /// What it computes at each position. Each term uses only earlier ones.
    pub terms: Vec<Term>,
    /// What it writes.
    pub outputs: Vec<Store>,
    /// The terms are `int32` arithmetic, which `f32` could not hold.
    pub integer: bool,
    /// Whether it changes a variable in place, as an optimizer does.
    pub is_update: bool,
}

impl Fusion {
    /// The most terms, so that a kernel can keep them in fixed space.
    pub const MAX_TERMS: usize = 40;
    /// The most outputs, for the same reason.
    pub const MAX_OUTPUTS: usize = 8;

    /// Adds a term, and gives its index.
    pub fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// Adds an input, and gives the index of the term that reads it.
    pub fn load(&mut self, load: Load) -> usize {
        self.inputs.push(load);
        self.push(Term::Input(self.inputs.len() - 1))
    }

    /// Adds the terms of an elementwise `op` whose inputs are the terms `arguments`, and gives the
    /// index of its result.
    pub(crate) fn push_op(&mut self, op: &Op, inputs: &[Spec], arguments: &[usize]) -> usize {
        if let Op::Elementwise(op) = op {
            self.push_function(op, inputs, arguments)
        } else if let Op::Fill(fill) = op {
            self.push(Term::Constant(fill.dtype.round(fill.value)))
        } else if let Op::SizeValue(size) = op {
            let size = size
                .0
                .fixed()
                .expect("open sizes are filled in before anything runs");
            self.push(Term::Constant(size as f64))
        } else {
            assert!(matches!(op, Op::Broadcast(_)), "{} has no terms", op.kind());
            // The load broadcasts.
            arguments[0]
        }
    }

    fn push_function(&mut self, op: &Elementwise, inputs: &[Spec], arguments: &[usize]) -> usize {
        let dtype = op.operand_type(inputs.iter().map(|input| input.dtype));
        let mut arguments = arguments.iter().copied();
        let mut operands = [0; 3];
        for (operand, literal) in operands
            .iter_mut()
            .zip(op.literals)
            .take(op.function.arity())
        {
            *operand = match literal {
                Some(literal) => self.push(Term::Constant(dtype.round(literal.value))),
                None => arguments.next().unwrap_or_default(),
            };
        }
        match op.function {
            Function::Cast(DType::Bool) => {
                operands[1] = self.push(Term::Constant(0.0));
                self.push(Term::Apply(Function::Binary(Binary::NotEqual), operands))
            }
            // Loads and stores convert.
            Function::Cast(_) | Function::StopGradient => operands[0],
            Function::Unary(_) | Function::Binary(_) | Function::Select => {
                self.push(Term::Apply(op.function, operands))
            }
        }
    }

    /// An upper bound on the constant terms that [`push_op`](Self::push_op) adds beside the result.
    pub(crate) fn constants_of(op: &Op) -> usize {
        let Op::Elementwise(op) = op else { return 0 };
        op.literals.iter().flatten().count()
            + usize::from(op.function == Function::Cast(DType::Bool))
    }

    /// Whether an elementwise `op` needs more digits than `f32` has.
    pub(crate) fn needs_integers(op: &Op, inputs: &[Spec], output: DType) -> bool {
        if let (Op::Elementwise(op), DType::Bool) = (op, output) {
            return op.operand_type(inputs.iter().map(|input| input.dtype)) == DType::I32;
        }
        output == DType::I32
    }
}

/// An input of a [`Fusion`].
#[derive(Clone, Copy, PartialEq)]
pub struct Load {
    /// The tensor.
    pub spec: Spec,
    /// The shape that it is broadcast to, whose size is the number of positions.
    pub over: Shape,
}

impl Load {
    /// Loads that read the same elements in the same order compare equal.
    pub fn new(spec: Spec, over: Shape) -> Self {
        let flat = over.flat();
        if spec.shape.size() == flat[0] {
            Self {
                spec: spec.with_shape(flat),
                over: flat,
            }
        } else {
            Self { spec, over }
        }
    }
}

/// One value that a [`Fusion`] has at each position.
#[derive(Clone, Copy)]
pub enum Term {
    /// The element of this input.
    Input(usize),
    /// In an epilogue, the element of the operation's result.
    OpResult,
    /// A number.
    Constant(f64),
    /// A function of as many earlier terms as it takes. A `bool` is 0 or 1.
    Apply(Function, [usize; 3]),
}

/// An output of a [`Fusion`].
#[derive(Clone)]
pub struct Store {
    /// The term that is written.
    pub term: usize,
    /// The type that it is written as.
    pub dtype: DType,
    /// The input, never a broadcast one, that is the same memory as this output.
    pub overwrites: Option<usize>,
}

impl Work {
    /// Its elementwise part.
    pub(crate) fn fusion(&self) -> Option<&Fusion> {
        match self {
            Self::Elementwise(fusion) | Self::WithEpilogue(_, fusion) => Some(fusion),
            Self::Op(_) => None,
        }
    }

    pub(crate) fn fusion_mut(&mut self) -> Option<&mut Fusion> {
        match self {
            Self::Elementwise(fusion) | Self::WithEpilogue(_, fusion) => Some(fusion),
            Self::Op(_) => None,
        }
    }

    /// Its operation, unless it is only elementwise.
    pub(crate) fn call(&self) -> Option<&OpCall> {
        match self {
            Self::Op(call) | Self::WithEpilogue(call, _) => Some(call),
            Self::Elementwise(_) => None,
        }
    }

    /// What it reads.
    pub(crate) fn input_specs(&self) -> impl Iterator<Item = Spec> {
        let of_call = self.call().into_iter().flat_map(|call| &call.inputs);
        let loads = self.fusion().into_iter().flat_map(|fusion| &fusion.inputs);
        of_call.chain(loads.map(|load| &load.spec)).copied()
    }

    /// What it writes.
    pub(crate) fn output_specs(&self) -> Vec<Spec> {
        match self {
            Self::Op(call) => call.outputs.clone(),
            Self::Elementwise(fusion) | Self::WithEpilogue(_, fusion) => {
                let shape = Shape::new([fusion.len]).expect("it is the size of a shape");
                let spec = |store: &Store| Spec {
                    shape,
                    dtype: store.dtype,
                };
                fusion.outputs.iter().map(spec).collect()
            }
        }
    }

    /// The work of one operation on its own.
    pub fn single(op: &Op, inputs: &[Spec], outputs: &[Spec]) -> Self {
        if !op.is_elementwise() {
            return Self::Op(OpCall::new(op, inputs.into(), outputs.into()));
        }
        let Spec { shape: over, dtype } = outputs[0];
        let mut fusion = Fusion {
            len: over.size(),
            ..Fusion::default()
        };
        let arguments: Vec<usize> = inputs
            .iter()
            .map(|&spec| fusion.load(Load::new(spec, over)))
            .collect();
        let term = fusion.push_op(op, inputs, &arguments);
        fusion.integer = Fusion::needs_integers(op, inputs, dtype);
        fusion.outputs.push(Store {
            term,
            dtype,
            overwrites: None,
        });
        Self::Elementwise(fusion)
    }
}
