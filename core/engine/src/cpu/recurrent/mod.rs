//! The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
//!
//! Sequences are independent, so each thread takes some of them through all time steps without
//! synchronising. A step is one GEMM with the recurrent kernel, which is packed once, followed by
//! the gates' elementwise arithmetic. With too few sequences for that, the threads work [`in_step`].

mod backward;
mod forward;
mod in_step;
#[cfg(test)]
mod tests;

use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine,
    matmul::{
        panel::{self, Matrix},
        prefetch::{L2_FLOATS, Prefetcher, Purpose},
    },
    padded,
    simd::Vector,
};
use crate::{backend::OpCall, error::Result, op::Cell};

// The inputs that both directions have.
const KERNEL: usize = 1;
const FIRST_STATE: usize = 2;
const FIRST_CELL: usize = 3;
const MASK: usize = 4;
/// In the forward pass, a GRU's recurrent bias. In the backward pass, the gradient of an LSTM's
/// cells.
const EXTRA: usize = 5;

// The forward pass's outputs, as inputs of the backward pass.
const SAVED_STATES: usize = 6;
const SAVED_CELLS: usize = 7;
const SAVED_GATES: usize = 8;

/// The sequences in a task: enough to amortise reading the kernel, and few enough to stay in cache.
const TASK_SEQUENCES: usize = 48;

/// With fewer sequences than this, a step takes as long as reading the kernel does.
const MIN_EFFICIENT_SEQUENCES: usize = 4;

/// Operands are prefetched if all steps of all sequences have at least this many pre-activations.
const PREFETCHED_SUMS: usize = 4 * L2_FLOATS;

pub(super) struct Recurrent {
    cell: Cell,
    batch: usize,
    steps: usize,
    units: usize,
    /// The pre-activations in one step of one sequence: the units times the gates.
    sums: usize,
    /// Which of the optional inputs are present.
    has: [bool; 6],
    backward: bool,
    workers: usize,
    /// How many threads share each time step. If there are several, `workers` is 1.
    step_workers: usize,
    /// The sequences of a task.
    per_task: usize,
    packed_len: usize,
    /// Whether the kernel is packed once, at the start of the scratch, for all workers. If it is
    /// small each worker packs its own, which is faster than reading cache lines that another core
    /// has just written.
    shares_kernel: bool,
    /// The floats from one worker's scratch to the next.
    worker_step: usize,
}

/// A range of sequences, with the memory that is needed to process them.
struct Task<'a> {
    isa: Isa,
    operands: Operands<'a>,
    sequences: Range<usize>,
    packed: *const f32,
    /// For each sequence, the gradients that it carries to its previous step: of the state, then of
    /// the cell.
    carried: *mut f32,
}

/// A row of `units` floats that may be absent, and then reads as zeros.
#[derive(Clone, Copy)]
struct OptionalRow(Option<*const f32>);

impl OptionalRow {
    /// # Safety
    /// If the row is present, it must have `min(lanes, LANES)` floats from `unit` on.
    #[inline(always)]
    unsafe fn load<V: Vector>(self, unit: usize, lanes: usize) -> V {
        if let Some(row) = self.0 {
            // SAFETY: the row is present, and the caller guarantees these lanes of it.
            unsafe { V::load_some(row.add(unit), lanes) }
        } else {
            V::splat(0.0)
        }
    }
}

impl Recurrent {
    pub fn new(machine: &Machine, cell: Cell, call: &OpCall, backward: bool) -> Self {
        let shape = call.inputs[0].shape;
        let kernel = call.inputs[KERNEL].shape;
        let units = kernel[0];
        let sums = kernel[1];
        let has = core::array::from_fn(|input| call.inputs[input].shape.size() > 0);
        let (depth, columns) = if backward {
            (sums, units)
        } else {
            (units, sums)
        };
        let packed_len = panel::packed_len(machine.isa, depth, columns);
        let batch = shape[0];
        let steps = shape[1];
        let is_large = packed_len >= L2_FLOATS;
        let sequence_cycles = sums.saturating_mul(units / 16 + 2);
        let by_sequences = machine
            .workers((batch * steps).saturating_mul(sequence_cycles))
            .min(batch.div_ceil(2));
        // Halved, since a step is handed over twice.
        let by_columns = machine.workers(
            batch
                .max(MIN_EFFICIENT_SEQUENCES)
                .saturating_mul(sequence_cycles)
                / 2,
        );
        let is_starved = is_large && batch < by_sequences * MIN_EFFICIENT_SEQUENCES;
        let is_in_step = by_columns > by_sequences || is_starved && by_columns == by_sequences;
        let step_workers = if is_in_step { by_columns } else { 1 };
        let workers = if is_in_step { 1 } else { by_sequences };
        let shares_kernel = is_large || step_workers > 1;
        let most_sequences = if step_workers > 1 {
            batch
        } else {
            TASK_SEQUENCES
        };
        let per_task = batch
            .div_ceil(workers * batch.div_ceil(most_sequences * workers))
            .next_multiple_of(2);
        let carried_len = if backward {
            per_task * 2 * padded(units)
        } else {
            0
        };
        let worker_step = carried_len + if shares_kernel { 0 } else { packed_len };
        Self {
            cell,
            batch,
            steps,
            units,
            sums,
            has,
            backward,
            workers,
            step_workers,
            per_task,
            packed_len,
            shares_kernel,
            worker_step,
        }
    }

    /// If the operands are large, queues one time step of `all`, which has `len` floats for each
    /// step.
    fn prefetch(
        &self,
        prefetcher: &mut Prefetcher,
        task: &Task,
        purpose: Purpose,
        all: *const f32,
        step: usize,
        len: usize,
    ) {
        let first = all.wrapping_add((task.sequences.start * self.steps + step) * len);
        let bytes = len * size_of::<f32>();
        if self.step_workers == 1 && self.batch * self.steps * self.sums >= PREFETCHED_SUMS {
            prefetcher.add(
                purpose,
                first.cast(),
                [task.sequences.len(), bytes],
                self.steps * bytes,
            );
        }
    }

    /// Row `index` of an optional input.
    #[inline(always)]
    fn optional(&self, operands: Operands, input: usize, index: usize) -> OptionalRow {
        OptionalRow(self.has[input].then(|| {
            operands
                .input::<f32>(input)
                .wrapping_add(index * self.units)
        }))
    }

    /// The state before a step: the previous row of `all`, or at step 0 the sequence's row of input
    /// `first`.
    #[inline(always)]
    fn before(
        &self,
        operands: Operands,
        all: *const f32,
        first: usize,
        sequence: usize,
        step: usize,
    ) -> OptionalRow {
        match step {
            0 => self.optional(operands, first, sequence),
            _ => OptionalRow(Some(
                all.wrapping_add((sequence * self.steps + step - 1) * self.units),
            )),
        }
    }

    /// # Safety
    /// `operands` must be valid, and the row exists.
    #[inline(always)]
    unsafe fn is_masked(&self, operands: Operands, row: usize) -> bool {
        // SAFETY: there is a mask, which has an element for each row, and the caller guarantees the
        // row.
        self.has[MASK] && !unsafe { *operands.input::<bool>(MASK).add(row) }
    }
}

impl Routine for Recurrent {
    fn scratch_bytes(&self) -> usize {
        (if self.shares_kernel {
            self.packed_len
        } else {
            0
        } + self.workers * self.worker_step)
            * size_of::<f32>()
    }

    fn scratch_shares(&self) -> usize {
        if self.shares_kernel { 1 } else { self.workers }
    }

    fn space_shares(&mut self, bytes: usize) {
        self.worker_step = bytes / size_of::<f32>();
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let units = self.units;
        let sums = self.sums;
        let scratch = operands.scratch.cast::<f32>();
        let ([row_step, column_step], depth, columns) = if self.backward {
            ([1, sums], sums, units)
        } else {
            ([sums, 1], units, sums)
        };
        // SAFETY: the scratch has room for the packed kernels, and each task has its own columns or
        // sequences.
        unsafe {
            let pack = |columns: Range<usize>, to: *mut f32| {
                let from = Matrix {
                    first: operands
                        .input::<f32>(KERNEL)
                        .add(columns.start * column_step),
                    row_step,
                    column_step,
                };
                panel::pack(
                    isa,
                    from,
                    depth,
                    columns.len(),
                    to.add(columns.start * depth),
                    depth,
                );
            };
            if self.shares_kernel {
                machine.split(
                    columns,
                    panel::width(isa),
                    self.packed_len / 2,
                    &|columns| pack(columns, scratch),
                );
            }
            if self.step_workers > 1 {
                let whole = Task {
                    isa,
                    operands,
                    sequences: 0..self.batch,
                    packed: scratch,
                    carried: scratch.add(self.packed_len),
                };
                self.run_in_step(machine, &whole);
                return Ok(());
            }
            machine.share(
                self.workers,
                self.batch.div_ceil(self.per_task),
                &|claims, worker| {
                    let own = scratch.add(worker * self.worker_step);
                    let packed = if self.shares_kernel { scratch } else { own };
                    let carried = own.add(self.packed_len);
                    for (done, index) in claims.enumerate() {
                        if done == 0 && !self.shares_kernel {
                            pack(0..columns, packed);
                        }
                        let sequences =
                            index * self.per_task..self.batch.min((index + 1) * self.per_task);
                        let task = Task {
                            isa,
                            operands,
                            sequences,
                            packed,
                            carried,
                        };
                        if self.backward {
                            self.backward(&task)
                        } else {
                            self.forward(&task)
                        }
                    }
                },
            );
        }
        Ok(())
    }
}
