//! A model's input and what follows from it: tensors that have no values, and remember the steps
//! that would compute them.
//!
//! No operation or layer has to reason about open sizes. Each step is tried on two made-up sets of
//! sizes, and whatever differs between the two results is open.

use alloc::{rc::Rc, string::String, vec, vec::Vec};

use super::Layer;
use crate::{
    DType, Engine, Error, OPEN, Result, Shape, Spec, Tensor, Variable, op::Op, plan::Recording,
    tensor::Storage,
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

pub(crate) enum Step {
    Input,
    Op(Op),
    /// `training` overrides the model's mode.
    Layer {
        layer: Layer,
        training: Option<bool>,
    },
}

pub(crate) enum Source {
    Symbol(Symbol),
    Constant(Tensor),
    Weight(Variable),
}

impl Symbol {
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        if let Storage::Symbol(symbol) = tensor.storage() { Some(symbol) } else { None }
    }

    pub fn spec(&self) -> Spec {
        let [first, second] = self.node.trials.each_ref().map(|specs| specs[self.output]);
        let sizes: Vec<_> =
            first.shape.iter().zip(&*second.shape).map(|(&a, &b)| if a == b { a } else { OPEN }).collect();
        first.with_shape(Shape::new(sizes).unwrap_or(first.shape))
    }

    pub fn key(&self) -> (usize, usize) {
        (Rc::as_ptr(&self.node).addr(), self.output)
    }
}

impl Node {
    fn into_tensors(self, engine: &Engine) -> Vec<Tensor> {
        let node = Rc::new(self);
        let symbols = (0..node.trials[0].len()).map(|output| Symbol { node: node.clone(), output });
        symbols.map(|symbol| Tensor::new(engine, symbol.spec(), Storage::Symbol(symbol))).collect()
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
        let [first, second] = TRIAL_SIZES.map(|[batch, length]| {
            let sample = shape.iter().map(|&size| if size == OPEN { length } else { size });
            Spec::new([batch].into_iter().chain(sample).collect::<Vec<_>>(), dtype)
        });
        let node = Node { step: Step::Input, sources: Vec::new(), trials: [vec![first?], vec![second?]] };
        Ok(node.into_tensors(self).swap_remove(0))
    }
}

pub(crate) fn apply_op(op: Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    extend(Step::Op(op.clone()), inputs, |specs| op.outputs(specs))
}

pub(super) fn apply_layer(layer: &Layer, input: &Tensor, training: Option<bool>) -> Result<Tensor> {
    let outputs = extend(Step::Layer { layer: layer.clone(), training }, &[input], |specs| {
        let program = Recording::of(input.engine(), specs, |x| Ok(vec![layer.forward(&x[0], false)?]))?;
        Ok(vec![program.spec(&program.outputs[0])])
    });
    Ok(outputs?.swap_remove(0))
}

fn extend(
    step: Step,
    inputs: &[&Tensor],
    outputs: impl Fn(&[Spec]) -> Result<Vec<Spec>>,
) -> Result<Vec<Tensor>> {
    let trial = |index: usize| {
        let spec =
            |x: &&Tensor| Symbol::of(x).map_or(x.spec(), |symbol| symbol.node.trials[index][symbol.output]);
        outputs(&inputs.iter().map(spec).collect::<Vec<_>>())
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
    let source = |input: &&Tensor| match (Symbol::of(input), input.variable()) {
        (Some(symbol), _) => Ok(Source::Symbol(symbol.clone())),
        (None, Some(variable)) => Ok(Source::Weight(variable)),
        (None, None) => input.buffer().map(|_| Source::Constant((*input).clone())),
    };
    let sources = inputs.iter().map(source).collect::<Result<_>>()?;
    Ok(Node { step, sources, trials }.into_tensors(inputs[0].engine()))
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
    first.help().zip(second.help()).into_iter().fold(error, |error, (a, b)| error.with_help(merge(a, b)))
}
