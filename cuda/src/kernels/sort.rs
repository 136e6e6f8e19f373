//! Sorting, and the scattered sum that sorts its indices.

use nnscript_engine::Result;
use nnscript_engine::backend::OpCall;
use nnscript_engine::op;

use super::{FaultKind, Job, THREADS, group_size, indices};
use crate::launch::{Arguments, Divisor, Place, Pointer};

const KEYS_PER_BLOCK: usize = 1024;
const ENTRIES_PER_CHUNK: usize = 256;

impl Job {
    /// Sorts the keys of each of `rows` rows of `source`, and returns where they are.
    fn sorted_keys(&mut self, source: Arguments, rows: usize, len: usize) -> Result<Pointer> {
        let mut run = group_size(len, KEYS_PER_BLOCK);
        let count = rows * len;
        let mut keys = self.reserve::<u64>(count);
        let runs = len.div_ceil(run);
        let arguments = fields![
            source,
            keys,
            Divisor(runs),
            rows as u32,
            len as u32,
            run.ilog2()
        ];
        self.launch(
            "sort_runs",
            (rows * runs * run).div_ceil(KEYS_PER_BLOCK),
            THREADS,
            0,
            arguments,
        )?;
        let mut spare = self.reserve::<u64>(if run < len { count } else { 0 });
        while run < len {
            self.for_each(
                "merge_runs",
                count,
                fields![keys, spare, Divisor(len), count as u32, run as u32],
            )?;
            std::mem::swap(&mut keys, &mut spare);
            run *= 2;
        }
        Ok(keys)
    }

    pub(super) fn sort(&mut self, call: &OpCall) -> Result<()> {
        let shape = call.inputs[0].shape;
        let dtype = call.inputs[0].dtype;
        let [rows, len, _] = shape.around(shape.rank() - 1..shape.rank());
        let keys = self.sorted_keys(
            fields![Place::Input(0), Place::Null, 0usize, dtype, 0],
            rows,
            len,
        )?;
        let places = fields![keys, Place::Input(0), Place::Output(0), Place::Output(1)];
        let arguments = fields![
            places,
            Divisor(len),
            shape.size() as u32,
            dtype.size() as u32
        ];
        self.for_each("arrange_by_keys", shape.size(), arguments)
    }

    pub(super) fn scatter_add(&mut self, op: &op::ScatterAdd, call: &OpCall) -> Result<()> {
        let [outer, len, inner] = call.outputs[0].shape.around(op.axis..op.axis + 1);
        let count = call.inputs[1].shape.size();
        let span = group_size(inner, THREADS / 2);
        let keys = self.sorted_keys(indices(call, 1, len, FaultKind::Index), 1, count)?;
        let chunks = count / ENTRIES_PER_CHUNK;
        let places = fields![
            keys,
            Place::Input(0),
            self.reserve::<f32>(outer * chunks * inner),
            Place::Output(0)
        ];
        for (kernel, rows) in [("scatter_chunks", chunks), ("scatter_add", len)] {
            let arguments = fields![
                places.clone(),
                outer * rows,
                inner,
                Divisor(rows),
                count as u32,
                span as u32
            ];
            self.for_each(kernel, outer * rows * span, arguments)?;
        }
        Ok(())
    }
}
