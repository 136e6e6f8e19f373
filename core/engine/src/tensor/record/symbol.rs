//! Symbols: an input and what follows from it. They have types but no values, and each points at
//! the step and the operands that would compute it.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    vec,
    vec::Vec,
};
use core::any::Any;

use super::{provenance, recording::infer_types};
use crate::{
    collect::TryVec,
    dtype::DType,
    error::Result,
    op::{Attribute, Distribution, Op},
    shape::{Arithmetic, OPEN, Shape, Size, Sizes, Spec, TensorType, Unknown},
    tensor::{Engine, EngineExt, RandomStream, Storage, Tensor, Variable, apply},
};

/// What a node of a model's [`Program`](crate::program::Program) does.
#[derive(Clone)]
pub enum Step {
    /// An operation.
    Op(Op),
    /// New random numbers at each run.
    Draw(Draw),
    /// A function that stays whole, so that it keeps its name and can run in several modes.
    Call(Rc<dyn Callee>),
}

/// A draw from a stream, which advances it.
#[derive(Clone)]
pub struct Draw {
    /// The shape of the numbers.
    pub sizes: Sizes,
    /// What they are drawn from.
    pub distribution: Distribution,
    /// The stream.
    pub stream: RandomStream,
}

/// A function of tensors that a program calls, such as a layer.
pub trait Callee: Any {
    /// Its outputs in its default mode. For inputs that have no values, this is how their types
    /// are found.
    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Whether it has variables that training changes.
    fn learns(&self) -> bool;
}

impl Step {
    /// Replaces each open size that it holds with what `change` gives for it.
    pub(crate) fn change_open_sizes(
        &mut self,
        change: &mut dyn FnMut(&Size) -> Result<Size>,
    ) -> Result<()> {
        match self {
            Self::Op(op) => op.change_open_sizes(change),
            Self::Draw(draw) => Attribute::Sizes(&mut draw.sizes).change_open_sizes(change),
            Self::Call(_) => Ok(()),
        }
    }

    pub(crate) fn run(&self, engine: &Engine, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match self {
            Self::Op(op) => apply(engine, op.clone(), &Vec::from_iter(operands)),
            Self::Draw(draw) => Ok(vec![draw.stream.draw(&draw.sizes, draw.distribution)?]),
            Self::Call(callee) => callee.run(operands),
        }
    }
}

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Symbol {
    pub node: Rc<SymbolNode>,
    pub output: usize,
}

pub(crate) struct SymbolNode {
    pub kind: Kind,
    /// Symbols and constants.
    pub operands: Vec<Tensor>,
    pub types: Vec<TensorType>,
}

pub(crate) enum Kind {
    Input,
    /// Whatever the variable holds when a program runs.
    Read(Variable),
    Step(Step),
}

impl Symbol {
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        if let Storage::Symbol(symbol) = tensor.storage() {
            Some(symbol)
        } else {
            None
        }
    }

    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.node, &other.node) && self.output == other.output
    }

    /// Tells nodes apart for as long as they live.
    pub fn address(&self) -> usize {
        Rc::as_ptr(&self.node).addr()
    }
}

impl SymbolNode {
    fn into_tensors(self, engine: &Engine) -> Vec<Tensor> {
        let node = Rc::new(self);
        let tensor = |(output, ty): (usize, &TensorType)| {
            Tensor::new(
                engine,
                ty.clone(),
                Storage::Symbol(Symbol {
                    node: node.clone(),
                    output,
                }),
            )
        };
        node.types.iter().enumerate().map(tensor).collect()
    }
}

// The default would recurse once for each step of the model.
impl Drop for SymbolNode {
    fn drop(&mut self) {
        let mut pending = core::mem::take(&mut self.operands);
        while let Some(operand) = pending.pop() {
            if let Some(state) = Rc::into_inner(operand.0)
                && let Storage::Symbol(symbol) = state.storage
                && let Some(mut node) = Rc::into_inner(symbol.node)
            {
                pending.append(&mut node.operands);
            }
        }
    }
}

impl Engine {
    /// The input of a model: a batch of any size whose samples have `shape`, in which sizes may be
    /// [`OPEN`].
    pub fn input(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        let shape = Shape::new(shape)?;
        ensure!(
            !shape.contains(&0),
            Shape,
            "a model's input cannot have the empty shape {shape}"
        );
        input(
            self,
            Spec {
                shape: shape.splice(0..0, &[OPEN])?,
                dtype,
            },
        )
    }
}

/// A symbol that follows from no other. Each of its open sizes is independent of all others.
pub fn input(engine: &Engine, spec: Spec) -> Result<Tensor> {
    Ok(leaf(engine, Kind::Input, TensorType::of_input(spec)?))
}

/// An [`input`] for batches like `sizes`, of any size. Each size that is open there is open here,
/// and is shown alike, but is independent of it.
pub fn input_like(engine: &Engine, sizes: &Sizes, dtype: DType) -> Result<Tensor> {
    let size = |(axis, size): (usize, Size)| {
        if axis > 0 && size.fixed().is_some() {
            return size;
        }
        let own = Size::variable(Unknown::InputAxis {
            is_batch: axis == 0,
        });
        match size.nominal() {
            Some(shown) if axis > 0 => Arithmetic::ShownAs.apply(&own, &shown.into()),
            _ => own,
        }
    };
    let sizes = Sizes::new(sizes.iter().enumerate().map(size))?;
    Ok(leaf(engine, Kind::Input, TensorType { sizes, dtype }))
}

pub(crate) fn read(variable: &Variable) -> Tensor {
    leaf(
        variable.engine(),
        Kind::Read(variable.clone()),
        TensorType::fixed(variable.spec()),
    )
}

fn leaf(engine: &Engine, kind: Kind, ty: TensorType) -> Tensor {
    SymbolNode {
        kind,
        operands: Vec::new(),
        types: vec![ty],
    }
    .into_tensors(engine)
    .swap_remove(0)
}

/// The outputs of `step` as symbols, even if its operands have values.
pub fn extend(engine: &Engine, step: Step, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    operands
        .iter()
        .try_for_each(|operand| engine.check_owns(operand.engine()))?;
    let operands = operands
        .iter()
        .map(|operand| provenance::resolve(operand))
        .try_vec()?;
    let types = match &step {
        Step::Op(op) => op.outputs(&Vec::from_iter(operands.iter().map(Tensor::ty)))?,
        Step::Draw(draw) => vec![TensorType {
            sizes: draw.sizes.clone(),
            dtype: draw.distribution.dtype()?,
        }],
        Step::Call(callee) => {
            let inputs = Vec::from_iter(operands.iter().map(|operand| operand.ty().clone()));
            infer_types(engine, &inputs, &mut |inputs| callee.run(inputs))?
        }
    };
    Ok(SymbolNode {
        kind: Kind::Step(step),
        operands,
        types,
    }
    .into_tensors(engine))
}

/// A symbol of each node that `outputs` depend on, after those of its operands. The walk stops at
/// the symbols for which `is_given` holds.
pub(crate) fn in_order<'a>(
    outputs: &'a [Tensor],
    is_given: &dyn Fn(&Symbol) -> bool,
) -> Vec<&'a Symbol> {
    let mut order = Vec::new();
    let mut met = BTreeSet::new();
    // A node comes up twice: when it is met, and once its operands are done.
    let mut pending = Vec::from_iter(
        outputs
            .iter()
            .rev()
            .filter_map(Symbol::of)
            .map(|symbol| (symbol, false)),
    );
    while let Some((symbol, is_ready)) = pending.pop() {
        if is_ready {
            order.push(symbol);
        } else if !is_given(symbol) && met.insert(symbol.address()) {
            pending.push((symbol, true));
            let operands = symbol.node.operands.iter().rev().filter_map(Symbol::of);
            pending.extend(operands.map(|operand| (operand, false)));
        }
    }
    order
}

/// `tensor` with values. A symbol has them if it follows from no input, as the first value of a
/// variable that is made in a traced function does.
pub(crate) fn evaluate(tensor: &Tensor) -> Result<Tensor> {
    let engine = tensor.engine();
    let order = in_order(core::slice::from_ref(tensor), &|_| false);
    let mut results = BTreeMap::<usize, Vec<Tensor>>::new();
    let value_of =
        |results: &BTreeMap<usize, Vec<Tensor>>, tensor: &Tensor| match Symbol::of(tensor) {
            Some(symbol) => results[&symbol.address()][symbol.output].clone(),
            None => tensor.clone(),
        };
    for symbol in order {
        let operands = Vec::from_iter(
            symbol
                .node
                .operands
                .iter()
                .map(|operand| value_of(&results, operand)),
        );
        let outputs = engine.suspended(false, || match &symbol.node.kind {
            Kind::Input => tensor.buffer().map(|_| Vec::new()),
            Kind::Read(variable) => Ok(vec![variable.value()?]),
            Kind::Step(step) => step.run(engine, &operands),
        })?;
        results.insert(symbol.address(), outputs);
    }
    let value = value_of(&results, tensor);
    value.buffer()?;
    Ok(value)
}
