//! Layers that are made of the user's own code. That code is traced into programs, which are what
//! runs and what is stored.

mod function;
mod gradient;
mod layer;
mod scan;

use alloc::{rc::Rc, vec::Vec};
use core::fmt;

pub(crate) use function::{TracedFunction, function_as_layer};
pub use gradient::custom_gradient;
pub use scan::scan;

use super::{
    Layer,
    model::graph::{Ends, Graph},
};
use crate::{
    Engine, Result, Sizes, Tensor, Variable,
    collect::TryVec,
    config::{Class, Setting, Value},
    op::{Elementwise, TensorType},
    program::{self, Step, Traced},
};

/// The classes that a stored model may name, and a script cannot.
pub(super) const CLASSES: &[Class] = &[
    layer::Custom::CLASS,
    scan::Scan::CLASS,
    gradient::CustomGradient::CLASS,
];

/// A program inside a layer, as one of its options.
#[derive(Clone)]
pub(in crate::nn) struct Subgraph(pub Rc<Graph>);

impl Subgraph {
    /// `arguments` has the sizes of what each input stands in for, where those are not its own.
    fn new(
        inputs: Vec<Tensor>,
        arguments: &[Sizes],
        outputs: &[Tensor],
        losses: &[Tensor],
        traced: Traced,
    ) -> Result<Self> {
        let [outputs, losses] =
            [outputs, losses].map(|tensors| tensors.iter().map(as_symbol).try_vec());
        let ends = Ends {
            inputs,
            outputs: outputs?,
            losses: losses?,
            traced,
        };
        Ok(Self(Rc::new(Graph::new(&ends, arguments)?)))
    }

    fn layers(&self) -> Vec<Layer> {
        self.0
            .layers()
            .into_iter()
            .map(|(layer, _)| layer)
            .collect()
    }

    /// Those that it reads, or that its layers have.
    fn trainable_weights(&self) -> Vec<Variable> {
        let mut weights = self.0.variables();
        weights.retain(|variable| variable.trainable() && variable.spec().dtype.is_float());
        weights.extend(self.layers().iter().flat_map(Layer::trainable_weights));
        weights
    }
}

/// `tensor` as a node of a program, even if it is a constant.
fn as_symbol(tensor: &Tensor) -> Result<Tensor> {
    if let Some(symbol) = program::as_output(tensor)? {
        return Ok(symbol);
    }
    let copy = Step::Op(Elementwise::cast(tensor.dtype()).into());
    Ok(program::extend(tensor.engine(), copy, &[tensor])?.swap_remove(0))
}

/// An input with exactly these sizes, in the type of `like`.
fn stand_in(engine: &Engine, sizes: Sizes, like: &Tensor) -> Tensor {
    program::input_of_type(
        engine,
        TensorType {
            sizes,
            dtype: like.dtype(),
        },
        None,
    )
}

impl Setting for Subgraph {
    fn from_value(value: &Value) -> Result<Self> {
        value
            .downcast()
            .cloned()
            .ok_or_else(|| value.unexpected("a recorded program"))
    }

    fn to_value(&self) -> Value {
        Value::object("a recorded program", self.clone())
    }
}

impl fmt::Debug for Subgraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subgraph({} steps)", self.0.program.nodes.len())
    }
}
