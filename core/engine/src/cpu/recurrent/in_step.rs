//! All threads on one time step, for a wide layer whose batch has too few sequences to share out.
//!
//! A step is two jobs: the GEMM, divided by the kernel's columns and then by sequences, and the gates, divided by
//! sequences. Each thread keeps to the same columns, so its part of the kernel stays in its cache.

use core::ops::Range;

use super::{Recurrent, Task};
use crate::cpu::{Machine, machine::portion, matmul::panel};

/// About the cycles that the gates take for each pre-activation.
const GATE_CYCLES: usize = 2;

impl Recurrent {
    /// # Safety
    /// `whole` must have all the sequences, valid operands, the packed kernel and room for all that is carried.
    pub(super) unsafe fn run_in_step(&self, machine: &Machine, whole: &Task) {
        let part = |sequences: Range<usize>| Task {
            carried: whole
                .carried
                .wrapping_add(sequences.start * self.carried_len()),
            sequences,
            ..*whole
        };
        let width = panel::width(whole.isa);
        let columns = if self.backward { self.units } else { self.sums };
        let panels = columns.div_ceil(width);
        let column_parts = self.step_workers.min(panels);
        let row_parts = (self.step_workers / column_parts).min(self.batch);
        let block = |index: usize| {
            let own = portion(panels, column_parts, index % column_parts);
            let sequences = portion(self.batch, row_parts, index / column_parts);
            (
                part(sequences),
                own.start * width..columns.min(own.end * width),
            )
        };
        let blocks = column_parts * row_parts;
        let gate_cycles = self.batch * self.sums * GATE_CYCLES;

        // SAFETY: within a job, tasks have different sequences or different columns. Each job ends before the next,
        // which reads what it wrote, begins.
        unsafe {
            if self.backward {
                self.clear_carried(whole);
                for step in (0..self.steps).rev() {
                    machine.split(self.batch, 1, gate_cycles, &|sequences| {
                        self.step_gradients(&part(sequences), step)
                    });
                    machine.parallel(blocks, blocks, &|index, _| {
                        let (task, units) = block(index);
                        self.multiply_gradients(&task, step, units);
                    });
                }
                self.write_first_gradients(whole);
            } else {
                for step in 0..self.steps {
                    machine.parallel(blocks, blocks, &|index, _| {
                        let (task, columns) = block(index);
                        self.multiply_states(&task, step, columns);
                    });
                    machine.split(self.batch, 1, gate_cycles, &|sequences| {
                        self.finish_steps(&part(sequences), step)
                    });
                }
            }
        }
    }
}
