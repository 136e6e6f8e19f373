//! Attention in one launch, and its gradients in two.

use nnscript_engine::Result;
use nnscript_engine::backend::OpCall;
use nnscript_engine::op::{Attention, AttentionSizes};

use super::{Job, THREADS};
use crate::launch::{Divisor, Place};

/// The rows and the columns of an output that one block makes.
const SIDE: usize = 64;

/// Two padded tiles.
const SHARED_BYTES: usize = 2 * SIDE * (SIDE + 4) * size_of::<f32>();

impl Job {
    pub(super) fn attention(&mut self, op: &Attention, call: &OpCall) -> Result<()> {
        let columns = call.outputs[0].shape[3];
        self.attention_outputs("attention", op, call, 0, columns)
    }

    pub(super) fn attention_gradient(&mut self, op: &Attention, call: &OpCall) -> Result<()> {
        let AttentionSizes {
            size, value_size, ..
        } = AttentionSizes::of(&call.inputs);
        self.attention_outputs("attention_query_gradient", op, call, 0, size)?;
        let columns = size.next_multiple_of(SIDE) + value_size;
        self.attention_outputs("attention_key_gradient", op, call, 1, columns)
    }

    /// Launches a block for each tile of the first `columns` of `output`. It may write the next output too.
    fn attention_outputs(
        &mut self,
        kernel: &str,
        op: &Attention,
        call: &OpCall,
        output: usize,
        columns: usize,
    ) -> Result<()> {
        let sizes = AttentionSizes::of(&call.inputs);
        let is_gradient = call.inputs.len() > 5;
        let shape = call.outputs[output].shape;
        let tiles = [columns.div_ceil(SIDE), shape[1].div_ceil(SIDE), shape[2]];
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
            place_if(!is_gradient || output > 0, Place::Output(output + 1))
        ];
        for count in tiles {
            arguments.push(Divisor(count));
        }
        let counts = [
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
        arguments.push(op.scale as f32);
        arguments.push((1.0 / (1.0 - op.dropout)) as f32);

        let blocks = sizes.batch * tiles.iter().product::<usize>();
        self.launch(kernel, blocks, THREADS, SHARED_BYTES, arguments)
    }
}
