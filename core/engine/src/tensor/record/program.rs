//! A program: typed values, and the nodes that compute them.

use alloc::{rc::Rc, vec::Vec};
use core::ops::Range;

use crate::{
    device::{Scope, Shard},
    error::Result,
    op::Op,
    shape::{Sizes, Spec, TensorType},
    tensor::{Tensor, Variable},
};

/// Nodes in an order that they can run in. Each value is written once, and its sizes are
/// expressions over the open axes of the inputs.
///
/// A flat program has only operations, and is what plans and exporters take. A model's program has
/// [`Step`](crate::program::Step)s, which may also call a layer. Replaying that while a flat one is
/// recorded inlines the calls.
pub struct Program<S = Op> {
    /// The number of inputs, which are the first values.
    pub inputs: usize,
    /// Everything that a node reads or writes.
    pub values: Vec<Value>,
    /// What it computes.
    pub nodes: Vec<Node<S>>,
    /// The tensors that it captured.
    pub constants: Vec<Tensor>,
    /// The variables that it reads or assigns.
    pub variables: Vec<Variable>,
    /// What it gives.
    pub outputs: Vec<Use>,
    /// Present if it is one rank's part of a batch.
    pub(crate) shard: Option<Shard>,
    /// Whether a step of a model holds an open size.
    pub(crate) uses_sizes: bool,
    /// The states of its random draws that take the engine's next seeds before each run.
    pub(crate) seeded: Vec<Variable>,
    pub(crate) guards: Vec<Rc<Guard>>,
}

/// Fails if something that a function took for a constant, when it was recorded, has changed.
pub type Guard = dyn Fn() -> Result<()>;

/// One step of a [`Program`].
pub struct Node<S = Op> {
    /// What it does.
    pub op: S,
    /// What it reads.
    pub inputs: Vec<Use>,
    /// The values that it writes.
    pub outputs: Range<usize>,
    /// Where it was asked for.
    pub scope: Scope,
}

/// A tensor in a [`Program`].
#[derive(Clone)]
pub struct Value {
    /// Its sizes and element type.
    pub ty: TensorType,
    /// Where it comes from.
    pub source: Source,
    /// The variable that holds it when the program ends.
    pub assigned_to: Option<usize>,
}

/// Where a [`Value`] comes from, as an index into one of the program's lists.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// An input.
    Input(usize),
    /// A captured tensor.
    Constant(usize),
    /// What a variable held when the program began.
    Variable(usize),
    /// A node.
    Node(usize),
}

/// A value under some shape. In a flat program, reshaping makes a new use and no new value.
#[derive(Clone)]
pub struct Use {
    /// The index of the value.
    pub value: usize,
    /// The shape that it is read in.
    pub sizes: Sizes,
    /// The id of the tensor that stood for it, which a tape may be tracking.
    pub(crate) tensor: u64,
}

impl Use {
    pub(crate) fn of(tensor: &Tensor, value: usize) -> Self {
        Self {
            value,
            sizes: tensor.sizes().clone(),
            tensor: tensor.id(),
        }
    }
}

impl<S> Program<S> {
    pub(crate) fn with_inputs<'a>(types: impl Iterator<Item = &'a TensorType>) -> Self {
        let input = |(index, ty): (usize, &TensorType)| Value {
            ty: ty.clone(),
            source: Source::Input(index),
            assigned_to: None,
        };
        let values = Vec::from_iter(types.enumerate().map(input));
        Self {
            inputs: values.len(),
            values,
            nodes: Vec::new(),
            constants: Vec::new(),
            variables: Vec::new(),
            outputs: Vec::new(),
            shard: None,
            uses_sizes: false,
            seeded: Vec::new(),
            guards: Vec::new(),
        }
    }

    /// The type of a value as it is read.
    pub fn type_of(&self, used: &Use) -> TensorType {
        self.values[used.value].ty.with_sizes(used.sizes.clone())
    }

    /// The same with the sizes as plain numbers.
    pub fn spec(&self, used: &Use) -> Spec {
        Spec {
            shape: used.sizes.shape(),
            dtype: self.values[used.value].ty.dtype,
        }
    }

    /// The node that computes a value, if one does.
    pub fn maker(&self, value: usize) -> Option<&Node<S>> {
        let Source::Node(node) = self.values[value].source else {
            return None;
        };
        Some(&self.nodes[node])
    }

    /// For each value, whether an output or a variable depends on it.
    pub fn needed_values(&self) -> Vec<bool> {
        let mut needed =
            Vec::from_iter(self.values.iter().map(|value| value.assigned_to.is_some()));
        for output in &self.outputs {
            needed[output.value] = true;
        }
        for node in self.nodes.iter().rev() {
            if needed[node.outputs.clone()].contains(&true) {
                for input in &node.inputs {
                    needed[input.value] = true;
                }
            }
        }
        needed
    }

    pub(crate) fn input_specs(&self, node: &Node<S>) -> Vec<Spec> {
        node.inputs.iter().map(|used| self.spec(used)).collect()
    }

    pub(crate) fn add_value(&mut self, ty: TensorType, source: Source) -> usize {
        self.values.push(Value {
            ty,
            source,
            assigned_to: None,
        });
        self.values.len() - 1
    }

    pub(crate) fn add_constant(&mut self, tensor: &Tensor) -> usize {
        self.constants.push(tensor.clone());
        self.add_value(
            tensor.ty().clone(),
            Source::Constant(self.constants.len() - 1),
        )
    }

    pub(crate) fn add_variable(&mut self, variable: &Variable) -> usize {
        self.variables.push(variable.clone());
        self.add_value(
            TensorType::fixed(variable.spec()),
            Source::Variable(self.variables.len() - 1),
        )
    }

    /// Gives the node's outputs.
    pub(crate) fn add_node(
        &mut self,
        op: S,
        inputs: Vec<Use>,
        types: &[TensorType],
        scope: Scope,
    ) -> Range<usize> {
        let outputs = self.values.len()..self.values.len() + types.len();
        for ty in types {
            self.add_value(ty.clone(), Source::Node(self.nodes.len()));
        }
        self.nodes.push(Node {
            op,
            inputs,
            outputs: outputs.clone(),
            scope,
        });
        outputs
    }
}
