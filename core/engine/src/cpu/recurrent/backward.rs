//! Backpropagation through time.

use super::{
    EXTRA, FIRST_CELL, FIRST_STATE, Recurrent, SAVED_CELLS, SAVED_GATES, SAVED_STATES, Task,
};
use crate::{
    cpu::{
        Operands,
        matmul::{
            panel::{self, Gemm, Repeat, Rows, Run},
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
        let &Task {
            isa,
            operands,
            ref sequences,
            packed,
            carried: c,
        } = task;
        let units = self.units;
        let c_step = 2 * padded(self.units);
        let width = panel::width(isa);
        let carried = |sequence: usize| c.wrapping_add((sequence - sequences.start) * c_step);
        // One run for each gate, so that prefetches are issued between them.
        let runs: [Run; 4] = core::array::from_fn(|gate| Run {
            a: gate * units,
            b: gate * units * width,
            len: units,
        });
        let of_sums = usize::from(self.cell == Cell::Gru);
        // The packed kernel's padding is zeros, so whole vectors can be written.
        let gemm = Gemm {
            accumulate: true,
            ..Gemm::packed(
                isa,
                &runs[..self.cell.gates()],
                packed,
                self.sums,
                units.next_multiple_of(isa.lanes()),
            )
        };
        // SAFETY: `carried` is this worker's scratch, with two padded rows for each sequence. All
        // other accesses are to rows of these sequences, which only this thread uses.
        unsafe {
            slice_at_mut(c, 0, sequences.len() * c_step).fill(0.0);
            for step in (0..self.steps).rev() {
                for sequence in sequences.clone() {
                    dispatch!(isa, V => {
                        self.step_gradient::<V>(operands, sequence, step, carried(sequence))
                    });
                }
                let mut prefetcher = match step.checked_sub(1) {
                    Some(next) => self.gradient_prefetches(task, next),
                    None if self.has[FIRST_STATE] => Prefetcher::default(),
                    None => break,
                };
                let a = operands
                    .output::<f32>(of_sums)
                    .add((sequences.start * self.steps + step) * self.sums);
                let a_steps = [0, self.steps * self.sums];
                let rows = Rows {
                    groups: 1,
                    per_group: sequences.len(),
                    a,
                    a_steps,
                    c,
                    c_steps: [0, c_step],
                };
                gemm.run_with(isa, &rows, Repeat::ONCE, &mut prefetcher);
            }
            for first in [FIRST_STATE, FIRST_CELL]
                .into_iter()
                .filter(|&first| self.has[first])
            {
                for sequence in sequences.clone() {
                    let from = carried(sequence).add((first - FIRST_STATE) * padded(units));
                    operands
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
