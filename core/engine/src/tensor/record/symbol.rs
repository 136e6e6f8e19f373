//! A model's input and what follows from it: tensors that have no values, and remember the steps
//! that would compute them.
//!
//! No operation or layer has to reason about open sizes. Each step is tried on two made-up sets of
//! sizes, and whatever differs between the two results is open.

use alloc::{rc::Rc, string::String, vec, vec::Vec};

use super::{Context, Layer, definition::Switches, lineage};
use crate::{
    DType, Distribution, Engine, Error, OPEN, RandomStream, Result, Shape, Spec, Tensor, Variable, op::Op,
    order::TryVec, plan::Recording, tensor::Storage,
};

/// The made-up batch sizes and lengths. They divide well, so that pooling and reshaping work.
const TRIAL_SIZES: [[usize; 2]; 2] = [[4, 960], [8, 1920]];

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Symbol {
    pub node: Rc<Node>,
    pub output: usize,
}

pub(crate) struct Node {
    pub step: Step,
    pub sources: Vec<Source>,
    /// What each output came to in the two trials.
    trials: [Vec<Spec>; 2],
}

#[derive(Clone)]
pub(crate) enum Step {
    Input(Spec),
    Op(Op),
    Layer(Layer, Switches),
    /// In these two, an open size is that of the model's inputs.
    Fill(Spec, f64),
    Random(Shape, Distribution, RandomStream),
}

#[derive(Clone)]
pub(crate) enum Source {
    Symbol(Symbol),
    Constant(Tensor),
    Weight(Variable),
}

impl Symbol {
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        if let Storage::Symbol(symbol) = tensor.storage() { Some(symbol) } else { None }
    }

    pub fn all_of(tensors: &[Tensor]) -> Vec<Self> {
        tensors.iter().filter_map(Self::of).cloned().collect()
    }

    /// The symbol that stands for `tensor`, if that follows from an input or from variables.
    pub fn reaching(tensor: &Tensor) -> Result<Option<Self>> {
        Ok(match lineage::source_of(tensor)? {
            Source::Symbol(symbol) => Some(symbol),
            Source::Constant(_) => None,
            weight @ Source::Weight(_) => {
                let copy = Step::Op(crate::op::Elementwise::cast(tensor.dtype()).into());
                Self::of(&extend(tensor.engine(), copy, vec![weight])?[0]).cloned()
            }
        })
    }

    pub fn tensor(&self, engine: &Engine) -> Tensor {
        Tensor::new(engine, self.spec(), Storage::Symbol(self.clone()))
    }

    pub fn spec(&self) -> Spec {
        self.node.spec(self.output)
    }
}

impl PartialEq for Symbol {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.node, &other.node) && self.output == other.output
    }
}

impl Source {
    pub fn spec(&self) -> Spec {
        match self {
            Self::Symbol(symbol) => symbol.spec(),
            Self::Constant(tensor) => tensor.spec(),
            Self::Weight(variable) => variable.spec(),
        }
    }
}

impl Node {
    pub fn outputs(&self) -> usize {
        self.trials[0].len()
    }

    /// What is known of an output, in which the sizes that differ between the trials are open.
    pub fn spec(&self, output: usize) -> Spec {
        let [first, second] = [&self.trials[0][output], &self.trials[1][output]];
        let mut shape = first.shape;
        for axis in (0..shape.rank()).filter(|&axis| second.shape.get(axis) != Some(&first.shape[axis])) {
            shape = shape.with(axis, OPEN).unwrap_or(shape);
        }
        first.with_shape(shape)
    }

    fn into_tensors(self, engine: &Engine) -> Vec<Tensor> {
        let node = Rc::new(self);
        let symbols = (0..node.outputs()).map(|output| Symbol { node: node.clone(), output });
        symbols.map(|symbol| symbol.tensor(engine)).collect()
    }
}

// The default would recurse once for each step of the model.
impl Drop for Node {
    fn drop(&mut self) {
        let mut pending = core::mem::take(&mut self.sources);
        while let Some(source) = pending.pop() {
            if let Source::Symbol(symbol) = source
                && let Some(mut node) = Rc::into_inner(symbol.node)
            {
                pending.append(&mut node.sources);
            }
        }
    }
}

impl Engine {
    /// The input of a model: a batch of any size whose samples have `shape`, in which sizes may be [`OPEN`].
    pub fn input(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        let shape = Shape::new(shape)?;
        ensure!(!shape.contains(&0), Shape, "a model's input cannot have the empty shape {shape}");
        made(self, Step::Input(Spec { shape: shape.splice(0..0, &[OPEN])?, dtype }))
    }
}

fn made(engine: &Engine, step: Step) -> Result<Tensor> {
    Ok(extend(engine, step, Vec::new())?.swap_remove(0))
}

pub(crate) fn fill(engine: &Engine, spec: Spec, value: f64) -> Result<Tensor> {
    made(engine, Step::Fill(spec, value))
}

/// Random numbers that a model draws anew for each batch, if they end up in one.
pub(crate) fn random(engine: &Engine, shape: Shape, distribution: Distribution) -> Result<Tensor> {
    let seed = engine.next_seed();
    let step = || Step::Random(shape, distribution, RandomStream::new(engine, seed));
    if shape.is_open() {
        return made(engine, step());
    }
    let numbers = engine.random_from_seed(shape, distribution, seed)?;
    Ok(if lineage::is_tracing(engine) {
        lineage::derive(step(), &[], vec![numbers]).swap_remove(0)
    } else {
        numbers
    })
}

pub(crate) fn apply_op(op: Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    extend(inputs[0].engine(), Step::Op(op), inputs.iter().copied().map(lineage::source_of).try_vec()?)
}

pub(super) fn apply_layer(layer: &Layer, inputs: &[Tensor], switches: Switches) -> Result<Vec<Tensor>> {
    inputs.iter().try_for_each(|input| inputs[0].engine().check_owns(input.engine()))?;
    extend(
        inputs[0].engine(),
        Step::Layer(layer.clone(), switches),
        inputs.iter().map(lineage::source_of).try_vec()?,
    )
}

/// `shape` with `batch` for an open first size, and `length` for any other.
pub(super) fn close(shape: Shape, [batch, length]: [usize; 2]) -> Result<Shape> {
    let mut open = (0..shape.rank()).filter(|&axis| shape[axis] == OPEN);
    open.try_fold(shape, |closed, axis| closed.with(axis, if axis == 0 { batch } else { length }))
}

impl Step {
    fn trial(&self, engine: &Engine, inputs: &[Spec], sizes: [usize; 2]) -> Result<Vec<Spec>> {
        let recorded = |function: &dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>| {
            let program = Recording::of(engine, inputs, function)?;
            Ok(program.outputs.iter().map(|output| program.spec(output)).collect())
        };
        match self {
            Self::Input(spec) | Self::Fill(spec, _) => Ok(vec![spec.with_shape(close(spec.shape, sizes)?)]),
            Self::Op(op) => op.outputs(inputs),
            Self::Layer(layer, switches) => {
                recorded(&|inputs| layer.forward(inputs, *switches, Context::default()))
            }
            Self::Random(shape, distribution, stream) => {
                recorded(&|_| Ok(vec![stream.draw(close(*shape, sizes)?, *distribution)?]))
            }
        }
    }
}

/// Adds a node, and returns its outputs.
pub(super) fn extend(engine: &Engine, step: Step, sources: Vec<Source>) -> Result<Vec<Tensor>> {
    let trial = |index: usize| {
        let spec = |source: &Source| match source {
            Source::Symbol(symbol) => symbol.node.trials[index][symbol.output],
            _ => source.spec(),
        };
        step.trial(engine, &sources.iter().map(spec).collect::<Vec<_>>(), TRIAL_SIZES[index])
    };
    let trials = match (trial(0), trial(1)) {
        (Ok(first), Ok(second)) => [first, second],
        (Err(first), Err(second)) => return Err(with_open_sizes(&first, &second)),
        (Err(error), _) | (_, Err(error)) => {
            return Err(error.with_help(
                "this works for only some sizes of an open axis; give the Input a fixed size there",
            ));
        }
    };
    Ok(Node { step, sources, trials }.into_tensors(engine))
}

/// The error of both trials, with `()` for each number that was made up.
fn with_open_sizes(first: &Error, second: &Error) -> Error {
    let merge = |first: &str, second: &str| -> String {
        let pieces = |text| str::as_bytes(text).chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let merged = pieces(first)
            .zip(pieces(second))
            .flat_map(|(a, b)| if a != b && a[0].is_ascii_digit() { b"()" } else { a });
        let in_step = pieces(first).count() == pieces(second).count();
        if in_step {
            String::from_utf8_lossy(&merged.copied().collect::<Vec<_>>()).into()
        } else {
            first.into()
        }
    };
    let error = Error::new(first.kind(), merge(first.message(), second.message()));
    let (Some(first), Some(second)) = (first.help(), second.help()) else { return error };
    error.with_help(merge(first, second))
}
