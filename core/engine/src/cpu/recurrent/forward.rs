//! The forward pass through time.

use core::ops::Range;

use super::{EXTRA, FIRST_CELL, FIRST_STATE, Recurrent, Task};
use crate::{
    cpu::{
        Operands,
        matmul::{
            panel::{Gemm, Rows, Run},
            prefetch::{Prefetcher, Purpose},
        },
        simd::{Vector, math},
    },
    op::Cell,
};

impl Recurrent {
    /// # Safety
    /// `operands` must be valid with the kernel packed, and no other thread may use these
    /// sequences.
    pub(super) unsafe fn forward(&self, task: &Task) {
        for step in 0..self.steps {
            // SAFETY: the caller gave these sequences to this thread, and earlier steps are finished.
            unsafe {
                self.multiply_states(task, step, 0..self.sums);
                self.finish_steps(task, step);
            }
        }
    }

    /// Writes these `columns` of the recurrent sums at `step`. They start on a panel.
    ///
    /// # Safety
    /// `operands` must be valid with the kernel packed, earlier steps are finished, and no other thread may use
    /// these columns of these sequences' gates.
    pub(super) unsafe fn multiply_states(&self, task: &Task, step: usize, columns: Range<usize>) {
        let &Task {
            isa,
            operands,
            ref sequences,
            packed,
            ..
        } = task;
        let previous = self
            .before(
                operands,
                operands.output(0),
                FIRST_STATE,
                sequences.start,
                step,
            )
            .0;
        let runs = [Run {
            a: 0,
            b: 0,
            len: if previous.is_some() { self.units } else { 0 },
        }];
        let c = operands
            .output::<f32>(2)
            .wrapping_add((sequences.start * self.steps + step) * self.sums + columns.start);
        let a_steps = [0, self.units * if step == 0 { 1 } else { self.steps }];
        let c_steps = [0, self.steps * self.sums];
        let rows = Rows {
            groups: 1,
            per_group: sequences.len(),
            a: previous.unwrap_or(c),
            a_steps,
            c,
            c_steps,
        };
        let mut prefetcher = Prefetcher::default();
        if step + 1 < self.steps {
            self.prefetch(
                &mut prefetcher,
                task,
                Purpose::Writing,
                operands.output(2),
                step + 1,
                self.sums,
            );
        }
        for output in 0..if self.cell == Cell::Simple { 1 } else { 2 } {
            self.prefetch(
                &mut prefetcher,
                task,
                Purpose::Writing,
                operands.output(output),
                step,
                self.units,
            );
        }
        self.prefetch(
            &mut prefetcher,
            task,
            Purpose::Reading,
            operands.input(0),
            step,
            self.sums,
        );
        // SAFETY: the GEMM reads these sequences' previous states, which are finished, and writes the columns of their
        // gates that the caller gave to this thread.
        unsafe {
            let panels = packed.add(columns.start * self.units);
            Gemm::packed(isa, &runs, panels, self.units, columns.len()).run_with(
                isa,
                &rows,
                &mut prefetcher,
            );
        }
    }

    /// # Safety
    /// As for [`activate`](Self::activate), for each of the task's sequences.
    pub(super) unsafe fn finish_steps(&self, task: &Task, step: usize) {
        let operands = task.operands;
        // In two passes, since a load waits long for recent stores that it straddles.
        // SAFETY: the caller gave these sequences to this thread, with their sums written.
        dispatch!(task.isa, V => unsafe {
            for sequence in task.sequences.clone() {
                self.activate::<V>(operands, sequence * self.steps + step);
            }
            for sequence in task.sequences.clone() {
                self.update_state::<V>(operands, sequence, step);
            }
        });
    }

    /// Turns the recurrent sums in a `row` of the gates into their activations.
    ///
    /// # Safety
    /// `operands` must be valid for the forward pass, the earlier steps of the row's sequence are finished, and no
    /// other thread may use it.
    #[inline(always)]
    unsafe fn activate<V: Vector>(&self, operands: Operands, row: usize) {
        let units = self.units;
        // SAFETY: the caller gave `row` to this thread, and every access is clipped to it.
        unsafe {
            let projected = operands.input::<f32>(0).add(row * self.sums);
            let gates = operands.output::<f32>(2).add(row * self.sums);
            // Short loops, one for each function, let the processor overlap their long chains.
            macro_rules! activate {
                ($gates:expr, $function:path) => {{
                    let end = $gates.end * units;
                    for place in ($gates.start * units..end).step_by(V::LANES) {
                        let sum = V::load_some(gates.add(place), end - place)
                            + V::load_some(projected.add(place), end - place);
                        $function(sum).store_some(gates.add(place), end - place);
                    }
                }};
            }
            match self.cell {
                Cell::Simple => activate!(0..1, math::tanh),
                Cell::Gru | Cell::Lstm => activate!(0..2, math::sigmoid),
            }
            if self.cell == Cell::Lstm {
                activate!(2..3, math::tanh);
                activate!(3..4, math::sigmoid);
            }
        }
    }

    /// Finishes one step of one sequence, whose gates have been activated.
    ///
    /// # Safety
    /// As for [`activate`](Self::activate).
    #[inline(always)]
    unsafe fn update_state<V: Vector>(&self, operands: Operands, sequence: usize, step: usize) {
        let units = self.units;
        let row = sequence * self.steps + step;
        let old_state = self.before(operands, operands.output(0), FIRST_STATE, sequence, step);
        let old_cell = self.before(operands, operands.output(1), FIRST_CELL, sequence, step);
        let state = operands.output::<f32>(0).wrapping_add(row * units);
        let cell = operands.output::<f32>(1).wrapping_add(row * units);
        // SAFETY: `row` belongs to the sequence that the caller gave to this thread, and every
        // access is clipped to it.
        unsafe {
            let projected = operands.input::<f32>(0).add(row * self.sums);
            let gates = operands.output::<f32>(2).add(row * self.sums);
            let is_masked = self.is_masked(operands, row);
            for unit in (0..units).step_by(V::LANES) {
                let lanes = units - unit;
                macro_rules! gate {
                    ($index:literal) => {
                        V::load_some(gates.add($index * units + unit), lanes)
                    };
                }
                let new_state = match self.cell {
                    Cell::Simple => gate!(0),
                    Cell::Gru => {
                        let sum = gate!(2) + self.optional(operands, EXTRA, 0).load(unit, lanes);
                        let candidate = math::tanh(
                            gate!(1)
                                .mul_add(sum, V::load_some(projected.add(2 * units + unit), lanes)),
                        );
                        sum.store_some(cell.add(unit), lanes);
                        candidate.store_some(gates.add(2 * units + unit), lanes);
                        gate!(0).mul_add(old_state.load::<V>(unit, lanes) - candidate, candidate)
                    }
                    Cell::Lstm => {
                        let old = old_cell.load(unit, lanes);
                        let new = if is_masked {
                            old
                        } else {
                            gate!(1).mul_add(old, gate!(0) * gate!(2))
                        };
                        new.store_some(cell.add(unit), lanes);
                        gate!(3) * math::tanh(new)
                    }
                };
                if is_masked {
                    old_state.load(unit, lanes)
                } else {
                    new_state
                }
                .store_some(state.add(unit), lanes);
            }
        }
    }
}
