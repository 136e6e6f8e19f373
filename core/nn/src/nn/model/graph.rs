//! A model's program, and what Keras derives from a model's graph: its layers and their order.

use alloc::{rc::Rc, vec, vec::Vec};

use crate::{
    Result, Sizes, Spec, Tensor, Variable,
    collect::sorted_by,
    nn::{Context, Layer, layer::LayerCall},
    op::TensorType,
    parallel,
    program::{Callee, Program, Source, Step, Traced, Use, input_name},
};

/// The symbols where a graph starts and stops.
#[derive(Clone)]
pub(in crate::nn) struct Ends {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The terms of `add_loss`.
    pub losses: Vec<Tensor>,
    /// What the function that it was traced from did beside computing those.
    pub traced: Traced,
}

impl Ends {
    pub fn new(inputs: Vec<Tensor>, outputs: Vec<Tensor>) -> Self {
        Self {
            inputs,
            outputs,
            losses: Vec::new(),
            traced: Traced::default(),
        }
    }
}

pub(in crate::nn) struct Graph {
    /// Its outputs are the model's, and then the terms of `add_loss`.
    pub program: Program<Step>,
    /// How many are the model's.
    pub outputs: usize,
    pub input_names: Vec<Option<Rc<str>>>,
}

impl Graph {
    /// For a function, `arguments` has the sizes of what it was first applied to.
    pub fn new(ends: &Ends, arguments: &[Sizes]) -> Result<Self> {
        let results = [&ends.outputs[..], &ends.losses].concat();
        Ok(Self {
            program: Program::of_function(&ends.inputs, arguments, &results, &ends.traced)?,
            input_names: ends.inputs.iter().map(input_name).collect(),
            outputs: ends.outputs.len(),
        })
    }

    pub fn input_types(&self) -> impl ExactSizeIterator<Item = &TensorType> {
        self.program.values[..self.program.inputs]
            .iter()
            .map(|input| &input.ty)
    }

    fn uses(&self) -> impl Iterator<Item = &Use> {
        self.program
            .nodes
            .iter()
            .flat_map(|node| &node.inputs)
            .chain(&self.program.outputs)
    }

    /// The first input that nothing reads.
    pub fn unused_input(&self) -> Option<usize> {
        (0..self.program.inputs).find(|&input| self.uses().all(|used| used.value != input))
    }

    /// The variables that plain tensor operations use, in the order of those operations.
    pub fn variables(&self) -> Vec<Variable> {
        let mut variables = Vec::new();
        for used in self.uses() {
            if let Source::Variable(index) = self.program.values[used.value].source {
                variables.push(self.program.variables[index].clone());
            }
        }
        for node in &self.program.nodes {
            if let Step::Assign(variable) = &node.op {
                variables.push(variable.clone());
            }
        }
        variables
    }

    /// Whether it reads a mask, or hands a tensor to a layer that might.
    pub fn may_use_mask(&self) -> bool {
        self.program
            .nodes
            .iter()
            .any(|node| matches!(node.op, Step::MaskOf(_) | Step::Call(_)))
    }

    /// The nodes that make these values.
    fn makers<'a>(&'a self, uses: &'a [Use]) -> impl DoubleEndedIterator<Item = usize> {
        uses.iter()
            .filter_map(|used| match self.program.values[used.value].source {
                Source::Node(node) => Some(node),
                Source::Input(_) | Source::Constant(_) | Source::Variable(_) => None,
            })
    }

    /// Each use of a layer with its first output, in Keras's order: furthest from the outputs
    /// first, and then as a depth-first walk from the outputs meets them.
    pub fn layers(&self) -> Vec<(Layer, Spec)> {
        let nodes = &self.program.nodes;
        let mut depths = vec![0usize; nodes.len()];
        for (index, node) in nodes.iter().enumerate().rev() {
            for maker in self.makers(&node.inputs) {
                depths[maker] = depths[maker].max(depths[index] + 1);
            }
        }

        let mut is_met = vec![false; nodes.len()];
        let mut walk = Vec::with_capacity(nodes.len());
        let mut pending = Vec::from_iter(self.makers(&self.program.outputs).rev());
        let assignments =
            (0..nodes.len()).filter(|&index| matches!(nodes[index].op, Step::Assign(_)));
        pending.splice(0..0, assignments);
        while let Some(index) = pending.pop() {
            if !core::mem::replace(&mut is_met[index], true) {
                walk.push(index);
                pending.extend(self.makers(&nodes[index].inputs).rev());
            }
        }

        let mut layers = Vec::new();
        for node in sorted_by(walk, |&index| !depths[index])
            .into_iter()
            .map(|index| &nodes[index])
        {
            if let Some(call) = LayerCall::of(&node.op) {
                layers.push((
                    call.layer.clone(),
                    self.program.values[node.outputs.start].ty.spec(),
                ));
            }
        }
        layers
    }

    /// The outputs for `inputs`, which have been made to fit.
    pub fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        let call = |callee: &dyn Callee, operands: &[Tensor], sharded: Option<&[bool]>| {
            match LayerCall::of_callee(callee) {
                Some(call) => {
                    call.layer
                        .forward(operands, call.switches, Context { sharded, ..context })
                }
                None => callee.run(operands),
            }
        };
        let mut results = self
            .program
            .run(inputs[0].engine(), inputs, context.sharded, &call)?
            .into_iter();
        let outputs = results
            .by_ref()
            .take(self.outputs)
            .map(|output| output.tensor)
            .collect();
        if let Some(losses) = context.losses {
            for term in results {
                let term = if term.is_sharded {
                    term.tensor
                } else {
                    parallel::scale_by_shard(term.tensor)?
                };
                losses.borrow_mut().push(term);
            }
        }
        Ok(outputs)
    }
}
