//! Symbols: an input and what follows from it. They have types but no values, and each points at
//! the step and the operands that would compute it.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    vec,
    vec::Vec,
};
use core::any::Any;

use super::{program::Guard, provenance, recording::infer_types};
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
    /// Assigns its operand to the variable, and gives it.
    Assign(Variable),
    /// The mask that its operand carries, which has this rank. All is true if there is none.
    MaskOf(usize),
    /// Its first operand with the second as its mask, or with none.
    WithMask,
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
            Self::Call(_) | Self::Assign(_) | Self::MaskOf(_) | Self::WithMask => Ok(()),
        }
    }

    pub(crate) fn run(&self, engine: &Engine, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match self {
            Self::Op(op) => apply(engine, op.clone(), &Vec::from_iter(operands)),
            Self::Draw(draw) => Ok(vec![draw.stream.draw(&draw.sizes, draw.distribution)?]),
            Self::Call(callee) => callee.run(operands),
            Self::Assign(variable) => variable.assign(&operands[0]).map(|()| operands.to_vec()),
            Self::MaskOf(rank) => Ok(vec![match operands[0].mask() {
                Some(mask) => mask.clone(),
                None => engine.ones(mask_type(&operands[0], *rank).sizes, DType::Bool)?,
            }]),
            Self::WithMask => Ok(vec![operands[0].with_mask(operands.get(1))]),
        }
    }
}

/// What a traced function did beside computing its outputs.
#[derive(Clone, Default)]
pub struct Traced {
    /// A symbol for each of its [assignments](Step::Assign).
    pub assignments: Vec<Tensor>,
    pub(crate) guards: Vec<Rc<Guard>>,
    pub(crate) may_assign: bool,
}

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Symbol {
    pub node: Rc<SymbolNode>,
    pub output: usize,
}

pub(crate) struct SymbolNode {
    /// Rises in the order that nodes are made.
    pub id: u64,
    pub kind: Kind,
    /// Symbols and constants.
    pub operands: Vec<Tensor>,
    pub types: Vec<TensorType>,
}

pub(crate) enum Kind {
    /// With its name, if it has one.
    Input(Option<Rc<str>>),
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

/// The outputs of a new node.
fn outputs_of(
    engine: &Engine,
    kind: Kind,
    operands: Vec<Tensor>,
    types: Vec<TensorType>,
) -> Vec<Tensor> {
    let id = engine.new_id();
    SymbolNode::outputs(
        &Rc::new(SymbolNode {
            id,
            kind,
            operands,
            types,
        }),
        engine,
    )
}

impl SymbolNode {
    pub fn outputs(node: &Rc<Self>, engine: &Engine) -> Vec<Tensor> {
        let tensor = |(output, ty): (usize, &TensorType)| {
            let node = node.clone();
            Tensor::new(engine, ty.clone(), Storage::Symbol(Symbol { node, output }))
        };
        node.types.iter().enumerate().map(tensor).collect()
    }
}

// The default would recurse once for each step of the model.
impl Drop for SymbolNode {
    fn drop(&mut self) {
        let mut pending = core::mem::take(&mut self.operands);
        while let Some(operand) = pending.pop() {
            let Some(state) = Rc::into_inner(operand.0) else {
                continue;
            };
            pending.extend(state.mask);
            if let Storage::Symbol(symbol) = state.storage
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

    /// An [`input`](Self::input) with a name, by which data can be matched to it, or with a fixed
    /// number of samples in each batch.
    pub fn input_with(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        name: Option<&str>,
        batch_size: Option<usize>,
    ) -> Result<Tensor> {
        let mut ty = self.input(shape, dtype)?.ty().clone();
        if let Some(batch_size) = batch_size {
            ensure!(
                batch_size > 0,
                Shape,
                "an input's batch_size must be at least 1"
            );
            ty.sizes = ty.sizes.with(0, batch_size)?;
        }
        Ok(input_of_type(self, ty, name))
    }
}

/// A symbol that follows from no other. Each of its open sizes is independent of all others.
pub fn input(engine: &Engine, spec: Spec) -> Result<Tensor> {
    Ok(input_of_type(engine, TensorType::of_input(spec)?, None))
}

/// An [`input`] with exactly these sizes.
pub fn input_of_type(engine: &Engine, ty: TensorType, name: Option<&str>) -> Tensor {
    leaf(engine, Kind::Input(name.map(Rc::from)), ty)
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
    Ok(input_of_type(engine, TensorType { sizes, dtype }, None))
}

pub(crate) fn read(variable: &Variable) -> Tensor {
    leaf(
        variable.engine(),
        Kind::Read(variable.clone()),
        TensorType::fixed(variable.spec()),
    )
}

/// [`read`], fixed at this point among any assignments that the trace has.
pub(crate) fn read_in_trace(variable: &Variable) -> Result<Tensor> {
    let value = read(variable);
    if !variable.engine().is_tracing_assignments() {
        return Ok(value);
    }
    // A program reads a variable when a node needs it, so a view makes that moment now.
    value.reshape_to(value.sizes())
}

/// Notes an assignment in a trace that may have them.
pub(crate) fn assign(variable: &Variable, value: &Tensor) -> Result<()> {
    let engine = variable.engine();
    let mut assigned = extend(engine, Step::Assign(variable.clone()), &[value])?;
    if let Some(traced) = engine.0.traced.borrow_mut().as_mut() {
        traced.assignments.append(&mut assigned);
    }
    Ok(())
}

fn leaf(engine: &Engine, kind: Kind, ty: TensorType) -> Tensor {
    outputs_of(engine, kind, Vec::new(), vec![ty]).swap_remove(0)
}

fn mask_type(tensor: &Tensor, rank: usize) -> TensorType {
    let leading =
        Sizes::new(tensor.sizes().iter().take(rank)).expect("some axes of a shape are a shape");
    TensorType {
        sizes: leading,
        dtype: DType::Bool,
    }
}

/// `symbol`, known to carry a mask of this rank when a program runs.
pub fn carrying_mask(symbol: &Tensor, rank: usize) -> Tensor {
    let kind = Kind::Step(Step::MaskOf(rank));
    let types = vec![mask_type(symbol, rank)];
    symbol.carrying(outputs_of(symbol.engine(), kind, vec![symbol.clone()], types).pop())
}

/// [`Tensor::with_mask`] as a step of a program.
pub(crate) fn with_mask(tensor: &Tensor, mask: Option<Tensor>) -> Tensor {
    let operands = Vec::from_iter([tensor].into_iter().chain(&mask).cloned());
    let types = vec![tensor.ty().clone()];
    outputs_of(tensor.engine(), Kind::Step(Step::WithMask), operands, types)[0].carrying(mask)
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
    let mut mask_ranks = Vec::new();
    let types = match (&step, &operands[..]) {
        (Step::Op(op), _) => op.outputs(&Vec::from_iter(operands.iter().map(Tensor::ty)))?,
        (Step::Draw(draw), _) => vec![TensorType {
            sizes: draw.sizes.clone(),
            dtype: draw.distribution.dtype()?,
        }],
        (Step::Call(callee), _) => {
            let outputs = infer_types(engine, &operands, &mut |inputs| callee.run(inputs))?;
            mask_ranks.extend(outputs.iter().map(|output| output.mask().map(Tensor::rank)));
            outputs.iter().map(|output| output.ty().clone()).collect()
        }
        (Step::Assign(_), [value]) => vec![value.ty().clone()],
        (&Step::MaskOf(rank), [tensor]) => vec![mask_type(tensor, rank)],
        (Step::WithMask, [tensor] | [tensor, _]) => {
            return Ok(vec![with_mask(tensor, operands.get(1).cloned())]);
        }
        (Step::Assign(_) | Step::MaskOf(_) | Step::WithMask, _) => {
            bail!(Argument, "a step cannot take {} operands", operands.len())
        }
    };
    let mut outputs = outputs_of(engine, Kind::Step(step), operands, types);
    for (output, rank) in outputs.iter_mut().zip(mask_ranks) {
        if let Some(rank) = rank {
            *output = carrying_mask(output, rank);
        }
    }
    Ok(outputs)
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
            Kind::Input(_) => tensor.buffer().map(|_| Vec::new()),
            Kind::Read(variable) => Ok(vec![variable.value()?]),
            Kind::Step(step) => step.run(engine, &operands),
        })?;
        results.insert(symbol.address(), outputs);
    }
    let value = value_of(&results, tensor);
    value.buffer()?;
    Ok(value)
}
