//! A model's prediction as a flat list of tensor operations, from which a host can write other formats.

use alloc::{vec, vec::Vec};

use super::{
    Saved, Saver,
    nodes::{distribution_fields, spec_fields},
    ops,
};
use crate::{
    Result, Spec,
    config::{Setting, Value},
    nn::{Context, Model},
    op::{Cell, Op},
    plan::{Recording, Use, ValueSource},
};

impl Model {
    /// What the model computes from inputs like these outside training, with its layers and masks
    /// spelled out as operations. The config has three lists:
    ///
    /// * `values`: each with a `shape`, a `dtype` and, for a weight or a constant, the name of its `tensor`.
    ///   The inputs come first.
    /// * `nodes`: each an `op` with its options as in a stored graph, its `inputs`, and the numbers of its `outputs`.
    /// * `outputs`. Like a node's inputs, each is the number of a `value` and the `shape` that it is read in.
    #[doc(hidden)]
    pub fn to_operations(&self, inputs: &[Spec]) -> Result<Saved> {
        self.prepare(inputs)?;
        let program = Recording::of(self.engine(), inputs, |inputs| self.run(inputs, Context::default()))?;
        let (mut saver, mut values, mut nodes) = (Saver::default(), Vec::new(), Vec::new());
        for value in &program.values {
            let tensor = match value.source {
                ValueSource::Constant(index) => {
                    saver.tensor("constant", program.constants[index].clone()).to_value()
                }
                ValueSource::Variable(index) => saver.variable(&program.variables[index].variable),
                _ => Value::None,
            };
            values.push(Value::map(spec_fields(value.spec).into_iter().chain([("tensor", tensor)])));
        }
        let uses = |uses: &[Use]| {
            let used =
                |used: &Use| Value::map([("value", used.value.to_value()), ("shape", used.shape.to_value())]);
            Value::List(uses.iter().map(used).collect())
        };
        for node in &program.nodes {
            let mut fields = describe(&node.op, &program.input_specs(node))?;
            fields.extend([("inputs", uses(&node.inputs)), ("outputs", node.outputs.to_value())]);
            nodes.push(Value::map(fields));
        }
        let config = [
            ("values", Value::List(values)),
            ("nodes", Value::List(nodes)),
            ("outputs", uses(&program.outputs)),
        ];
        Ok(Saved { config: Value::map(config), tensors: saver.into_tensors()? })
    }
}

/// Adds the operations that only layers use to those that a stored graph can hold.
fn describe(op: &Op, inputs: &[Spec]) -> Result<Vec<(&'static str, Value)>> {
    let (name, fields) = match op {
        Op::Elementwise(function) => {
            let operand_type = ("operand_type", function.operand_type(inputs).to_value());
            return Ok(ops::describe(op)?.into_iter().chain([operand_type]).collect());
        }
        Op::Fill(fill) => ("fill", vec![("value", ops::number(fill.value))]),
        Op::MatMul(product) => ("matmul", vec![("transposed", product.transposed.to_value())]),
        Op::ConvInputGradient(transposed) => ("conv2d_transpose", ops::window(&transposed.window)),
        Op::Depthwise(depthwise) if depthwise.makes == 2 => {
            ("depthwise_conv2d", ops::window(&depthwise.window))
        }
        Op::Recurrent(recurrent) => match recurrent.0 {
            Cell::Simple => ("simple_rnn", vec![]),
            Cell::Gru => ("gru", vec![]),
            Cell::Lstm => ("lstm", vec![]),
        },
        Op::Random(random) => ("random", distribution_fields(random.distribution).into()),
        _ => return ops::describe(op),
    };
    Ok([("op", Value::Text(name.into()))].into_iter().chain(fields).collect())
}
