//! Recurrent layers: one launch for whole sequences, or a GEMM and a fused cell for each step.

use nnscript_engine::Result;
use nnscript_engine::backend::OpCall;
use nnscript_engine::op::Cell;

use super::fused::Program;
use super::matmul::Gemm;
use super::operands::Operand;
use super::tiling::GemmSize;
use super::{Job, WARP};
use crate::launch::{Arguments, Place, Pointer};

const MAX_THREADS: usize = 512;

/// In the whole-sequence kernel, a multiprocessor rereads the weights at every step of each of its
/// sequences. Beyond this many reads for one step, two launches for each step are faster.
const MAX_WEIGHTS_PER_STEP: usize = 200_000;

// The inputs that both directions have.
const KERNEL: usize = 1;
const FIRST_STATE: usize = 2;

/// The threads that the whole-sequence backward kernel is given for each unit.
const BACKWARD_THREADS_PER_UNIT: usize = 4;

/// The weights that a thread multiplies at a time. What they meet is padded to whole groups.
const GROUP: usize = 16;

// The whole-sequence kernels have a thread for each unit.
const _: () = assert!(MAX_WEIGHTS_PER_STEP <= MAX_THREADS * MAX_THREADS);

struct Recurrence {
    cell: Cell,
    batch: usize,
    steps: usize,
    units: usize,
    sums: usize,
    has_first_state: bool,
    /// The addresses that the kernels' `RecurrentArgs` starts with.
    operands: Arguments,
}

impl Recurrence {
    fn arguments(
        &self,
        carried: Pointer,
        parts: Pointer,
        part_count: usize,
        step: usize,
    ) -> Arguments {
        let mut arguments = fields![self.operands.clone(), carried, parts];
        let numbers = [
            part_count,
            step,
            self.cell as usize,
            self.batch,
            self.steps,
            self.units,
            self.sums,
        ];
        numbers
            .into_iter()
            .for_each(|number| arguments.push(number as u32));
        arguments
    }

    /// One step of every sequence in an output that has `width` floats a step.
    fn step_of(&self, output: usize, width: usize, step: usize) -> Operand {
        Operand::strided(
            Place::Output(output).plus(4 * step * width),
            [self.batch, width],
            self.steps * width,
        )
    }

    /// The GEMM of `rows` with the recurrent kernel, or in the backward pass with its transpose.
    fn through_kernel(&self, rows: Operand, backward: bool) -> Gemm {
        let kernel = Operand::strided(
            Place::Input(KERNEL).plus(0),
            [self.units, self.sums],
            self.sums,
        );
        let (kind, columns, depth) = if backward {
            ("matmul_nt", self.units, self.sums)
        } else {
            ("matmul_nn", self.sums, self.units)
        };
        Gemm {
            kind,
            operands: [rows, kernel],
            is_rounded: false,
            sizes: GemmSize {
                batch: 1,
                rows: self.batch,
                columns,
                depth,
            },
        }
    }
}

impl Job {
    pub(super) fn recurrent(&mut self, cell: Cell, call: &OpCall, backward: bool) -> Result<()> {
        let shape = call.inputs[0].shape;
        let kernel = call.inputs[KERNEL].shape;
        let has = |input: usize| call.inputs[input].shape.size() > 0;
        let inputs = (0..call.inputs.len()).map(|input| {
            if has(input) {
                Place::Input(input)
            } else {
                Place::Null
            }
        });
        let places = inputs
            .chain((0..call.outputs.len()).map(Place::Output))
            .chain([Place::Null; 4]);
        let mut operands = Arguments::default();
        places.take(13).for_each(|place| operands.push(place));
        let batch = shape[0];
        let steps = shape[1];
        let units = kernel[0];
        let sums = kernel[1];
        let recurrence = Recurrence {
            cell,
            batch,
            steps,
            units,
            sums,
            has_first_state: has(FIRST_STATE),
            operands,
        };

        if batch.div_ceil(self.card.multiprocessors) * kernel.size() > MAX_WEIGHTS_PER_STEP {
            return self.step_by_step(&recurrence, backward);
        }
        let (name, threads, floats) = if backward {
            (
                "recur_backwards",
                BACKWARD_THREADS_PER_UNIT * units,
                sums.next_multiple_of(BACKWARD_THREADS_PER_UNIT * GROUP) + units,
            )
        } else {
            ("recur", sums, units.next_multiple_of(GROUP) + sums)
        };
        let arguments = recurrence.arguments(Place::Null.plus(0), Place::Null.plus(0), 0, 0);
        self.launch(
            name,
            batch,
            threads.next_multiple_of(WARP).min(MAX_THREADS),
            4 * floats,
            arguments,
        )
    }

    fn step_by_step(&mut self, recurrence: &Recurrence, backward: bool) -> Result<()> {
        let &Recurrence {
            cell,
            batch,
            steps,
            units,
            sums,
            has_first_state,
            ..
        } = recurrence;
        let carried = self.reserve::<[f32; 2]>(if backward { batch * units } else { 0 });
        // Every step's parts go to the same place, at the end of the scratch.
        let parts = self.reserve::<f32>(0);
        let mut step = |kernel, step, rows: Option<Operand>| {
            let mut part_count = 0;
            if let Some(gemm) = rows.map(|rows| recurrence.through_kernel(rows, backward)) {
                let tiling = gemm.tiling(self, true);
                part_count = tiling.parts;
                self.scratch_bytes = self
                    .scratch_bytes
                    .max(parts.bytes + 4 * part_count * gemm.sizes.len());
                gemm.launch(self, &tiling, &Program::writing(parts, gemm.sizes.columns))?;
            }
            self.for_each(
                kernel,
                batch * units,
                recurrence.arguments(carried, parts, part_count, step),
            )
        };
        if backward {
            return (0..=steps).rev().try_for_each(|left| {
                let is_needed = left < steps && (left > 0 || has_first_state);
                let of_sums = is_needed
                    .then(|| recurrence.step_of(usize::from(cell == Cell::Gru), sums, left));
                step("recur_one_step_backwards", left, of_sums)
            });
        }
        let first = || Operand::strided(Place::Input(FIRST_STATE).plus(0), [batch, units], units);
        (0..steps).try_for_each(|done| {
            let state = if done > 0 {
                Some(recurrence.step_of(0, units, done - 1))
            } else {
                has_first_state.then(first)
            };
            step("recur_one_step", done, state)
        })
    }
}
