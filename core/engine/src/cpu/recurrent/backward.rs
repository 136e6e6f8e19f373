//! Backpropagation through time.

use core::ops::Range;

use super::{
    EXTRA, FIRST_CELL, FIRST_STATE, Recurrent, SAVED_CELLS, SAVED_GATES, SAVED_STATES, Task,
};
use crate::{
    cpu::{
        Operands,
        matmul::{
            panel::{self, Gemm, Rows, Run},
            prefetch::{Prefetcher, Purpose},
        },
        padded,
        simd::{Vector, math},
        slice_at_mut,
    },
    op::Cell,
};

impl Recurrent {
    /// # Safety
    /// `operands` must be valid for the backward pass, with the kernel packed, and no other thread
    /// may use these sequences or `carried`.
    pub(super) unsafe fn backward(&self, task: &Task) {
        // SAFETY: the caller gave these sequences and `carried` to this thread, and the steps go from the last.
        unsafe {
            self.clear_carried(task);
            for step in (0..self.steps).rev() {
                self.step_gradients(task, step);
                self.multiply_gradients(task, step, 0..self.units);
            }
            self.write_first_gradients(task);
        }
    }

    /// The floats that each sequence carries.
    pub(super) fn carried_len(&self) -> usize {
        2 * padded(self.units)
    }

    /// # Safety
    /// `carried` must have room for the task's sequences, and no other thread may use it.
    pub(super) unsafe fn clear_carried(&self, task: &Task) {
        // SAFETY: the caller guarantees that much of `carried`.
        unsafe {
            slice_at_mut(task.carried, 0, task.sequences.len() * self.carried_len()).fill(0.0)
        }
    }

    /// # Safety
    /// As for [`step_gradient`](Self::step_gradient), for each of the task's sequences.
    pub(super) unsafe fn step_gradients(&self, task: &Task, step: usize) {
        let operands = task.operands;
        for (index, sequence) in task.sequences.clone().enumerate() {
            // SAFETY: the caller gave this sequence and its part of `carried` to this thread.
            unsafe {
                let carried = task.carried.add(index * self.carried_len());
                dispatch!(task.isa, V => self.step_gradient::<V>(operands, sequence, step, carried));
            }
        }
    }

    /// Adds what goes back through the recurrent kernel at `step` to these `units` of `carried`. They start on a panel.
    ///
    /// # Safety
    /// `operands` must be valid with the kernel packed, this step's gradients are written, and no other thread may use
    /// these units of `carried`.
    pub(super) unsafe fn multiply_gradients(&self, task: &Task, step: usize, units: Range<usize>) {
        let mut prefetcher = match step.checked_sub(1) {
            Some(next) => self.gradient_prefetches(task, next),
            None if self.has[FIRST_STATE] => Prefetcher::default(),
            None => return,
        };
        let isa = task.isa;
        // One run for each gate, so that prefetches are issued between them.
        let runs: [Run; 4] = core::array::from_fn(|gate| Run {
            a: gate * self.units,
            b: gate * self.units * panel::width(isa),
            len: self.units,
        });
        let runs = &runs[..self.cell.gates()];
        let of_sums = task
            .operands
            .output::<f32>(usize::from(self.cell == Cell::Gru));
        // SAFETY: the packed kernel's padding is zeros and the rows of `carried` are padded, so whole vectors can be
        // written. The caller gave these units of them to this thread.
        unsafe {
            let panels = task.packed.add(units.start * self.sums);
            let columns = units.len().next_multiple_of(isa.lanes());
            let gemm = Gemm {
                accumulate: true,
                ..Gemm::packed(isa, runs, panels, self.sums, columns)
            };
            let rows = Rows {
                groups: 1,
                per_group: task.sequences.len(),
                a: of_sums.add((task.sequences.start * self.steps + step) * self.sums),
                a_steps: [0, self.steps * self.sums],
                c: task.carried.add(units.start),
                c_steps: [0, self.carried_len()],
            };
            gemm.run_with(isa, &rows, &mut prefetcher);
        }
    }

    /// Copies what was carried past step 0 to the gradients of the first state and cell, if there are any.
    ///
    /// # Safety
    /// `operands` must be valid, every step is finished, and no other thread may use these sequences.
    pub(super) unsafe fn write_first_gradients(&self, task: &Task) {
        let units = self.units;
        for first in [FIRST_STATE, FIRST_CELL] {
            if !self.has[first] {
                continue;
            }
            for (index, sequence) in task.sequences.clone().enumerate() {
                // SAFETY: the output has a row for this sequence, and `carried` has two.
                unsafe {
                    let from = task
                        .carried
                        .add(index * self.carried_len() + (first - FIRST_STATE) * padded(units));
                    task.operands
                        .output::<f32>(first)
                        .add(sequence * units)
                        .copy_from_nonoverlapping(from, units);
                }
            }
        }
    }

    /// What [`step_gradient`](Self::step_gradient) will read and write at `step`.
    fn gradient_prefetches(&self, task: &Task, step: usize) -> Prefetcher {
        let operands = task.operands;
        let before = step.saturating_sub(1);
        let mut prefetcher = Prefetcher::default();
        for output in 0..=usize::from(self.cell == Cell::Gru) {
            self.prefetch(
                &mut prefetcher,
                task,
                Purpose::Writing,
                operands.output(output),
                step,
                self.sums,
            );
        }
        let mut read = |input, step, len| {
            self.prefetch(
                &mut prefetcher,
                task,
                Purpose::Reading,
                operands.input(input),
                step,
                len,
            )
        };
        read(0, step, self.units);
        read(SAVED_GATES, step, self.sums);
        match self.cell {
            Cell::Simple => {}
            Cell::Lstm => read(SAVED_CELLS, before, self.units),
            Cell::Gru => {
                read(SAVED_STATES, before, self.units);
                read(SAVED_CELLS, step, self.units);
            }
        }
        prefetcher
    }

    /// Writes the gradients of one step's pre-activations. Leaves in `carried` the gradient that
    /// reaches the previous step directly, and not through the recurrent kernel.
    ///
    /// # Safety
    /// `operands` must be valid for the backward pass, no other thread may use this sequence, and
    /// `carried` is its scratch.
    #[inline(always)]
    unsafe fn step_gradient<V: Vector>(
        &self,
        operands: Operands,
        sequence: usize,
        step: usize,
        carried: *mut f32,
    ) {
        let units = self.units;
        let row = sequence * self.steps + step;
        let zero = V::splat(0.0);
        let one = V::splat(1.0);
        let states = operands.input::<f32>(SAVED_STATES);
        let cells = operands.input::<f32>(SAVED_CELLS);
        let old_state = self.before(operands, states, FIRST_STATE, sequence, step);
        let old_cell = self.before(operands, cells, FIRST_CELL, sequence, step);
        // SAFETY: every access is clipped to this row of the caller's sequence, or is in `carried`,
        // whose rows are padded to whole vectors.
        unsafe {
            let is_masked = self.is_masked(operands, row);
            for unit in (0..units).step_by(V::LANES) {
                let lanes = units - unit;
                let place = row * self.sums + unit;
                let carried = carried.add(unit);
                macro_rules! gate {
                    ($index:literal) => {
                        V::load_some(
                            operands
                                .input::<f32>(SAVED_GATES)
                                .add(place + $index * units),
                            lanes,
                        )
                    };
                }
                macro_rules! write {
                    ($output:literal: $($index:literal $gradient:expr),+) => {{
                        $((if is_masked { zero } else { $gradient }).store_some(
                            operands.output::<f32>($output).add(place + $index * units),
                            lanes,
                        );)+
                    }};
                }
                let of_state =
                    V::load_some(operands.input::<f32>(0).add(row * units + unit), lanes)
                        + V::load(carried);
                let mut direct = zero;
                match self.cell {
                    Cell::Simple => write!(0: 0 of_state * (one - gate!(0) * gate!(0))),
                    Cell::Gru => {
                        let update = gate!(0);
                        let reset = gate!(1);
                        let candidate = gate!(2);
                        let of_candidate =
                            of_state * (one - update) * (one - candidate * candidate);
                        let of_update = of_state
                            * (old_state.load::<V>(unit, lanes) - candidate)
                            * update
                            * (one - update);
                        let of_reset = of_candidate
                            * V::load_some(cells.add(row * units + unit), lanes)
                            * reset
                            * (one - reset);
                        write!(0: 0 of_update, 1 of_reset, 2 of_candidate);
                        write!(1: 0 of_update, 1 of_reset, 2 of_candidate * reset);
                        direct = of_state * update;
                    }
                    Cell::Lstm => {
                        let input = gate!(0);
                        let forget = gate!(1);
                        let candidate = gate!(2);
                        let output = gate!(3);
                        let squashed =
                            math::tanh(V::load_some(cells.add(row * units + unit), lanes));
                        let passed = V::load(carried.add(padded(units)))
                            + self.optional(operands, EXTRA, row).load(unit, lanes);
                        let of_cell =
                            (of_state * output).mul_add(one - squashed * squashed, passed);
                        if is_masked { passed } else { of_cell * forget }
                            .store(carried.add(padded(units)));
                        write!(0:
                            0 of_cell * candidate * input * (one - input),
                            1 of_cell * old_cell.load(unit, lanes) * forget * (one - forget),
                            2 of_cell * input * (one - candidate * candidate),
                            3 of_state * squashed * output * (one - output)
                        );
                    }
                }
                if is_masked { of_state } else { direct }.store(carried);
            }
        }
    }
}
