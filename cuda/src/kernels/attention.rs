//! Attention, and its gradients in a launch each.

use nnscript_engine::Result;
use nnscript_engine::backend::OpCall;
use nnscript_engine::op::{Attention, AttentionSizes};

use super::{Job, WARP};
use crate::launch::Place;

/// The elements of a row that one warp makes.
const SLICE: usize = 4 * WARP;

impl Job {
    pub(super) fn attention(&mut self, op: &Attention, call: &OpCall) -> Result<()> {
        self.attention_output("attention", op, call, 0)
    }

    pub(super) fn attention_gradient(&mut self, op: &Attention, call: &OpCall) -> Result<()> {
        self.attention_output("attention_query_gradient", op, call, 0)?;
        self.attention_output("attention_key_gradient", op, call, 1)?;
        self.attention_output("attention_key_gradient", op, call, 2)
    }

    fn attention_output(
        &mut self,
        kernel: &str,
        op: &Attention,
        call: &OpCall,
        output: usize,
    ) -> Result<()> {
        let sizes = AttentionSizes::of(&call.inputs);
        let is_gradient = call.inputs.len() > 5;
        let place_if = |is_there, place| if is_there { place } else { Place::Null };
        let mut arguments = fields![
            Place::Input(0),
            Place::Input(1),
            Place::Input(2),
            place_if(sizes.mask_steps.is_some(), Place::Input(3)),
            place_if(op.dropout > 0.0, Place::Input(4)),
            place_if(is_gradient, Place::Input(5)),
            place_if(is_gradient, Place::Input(6)),
            place_if(is_gradient, Place::Input(7)),
            Place::Output(output),
            place_if(!is_gradient, Place::Output(1))
        ];
        let counts = [
            sizes.batch,
            sizes.queries,
            sizes.keys,
            sizes.heads,
            sizes.key_heads,
            sizes.size,
            sizes.value_size,
        ];
        for count in counts
            .into_iter()
            .chain(sizes.mask_steps.unwrap_or_default())
        {
            arguments.push(count as u32);
        }
        arguments.push(op.causal);
        arguments.push(op.dropout_threshold());
        arguments.push(output == 2);
        arguments.push(op.scale as f32);
        arguments.push((1.0 / (1.0 - op.dropout)) as f32);

        let [rows, size, _] = call.outputs[output].shape.around(3..4);
        self.for_each(kernel, rows * size.div_ceil(SLICE) * WARP, arguments)
    }
}
