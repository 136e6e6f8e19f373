//! The LSTM recurrence and its gradient.
//!
//! Sequences do not depend on each other, so each thread takes some through all their steps and
//! never waits. The recurrent kernel is packed once.

use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine, padded,
    panel::{self, Matrix, Product, Rows, Run},
    part_mut,
    simd::{Vector, math},
};
use crate::{Result, backend::Call};

pub(super) struct Lstm {
    batch: usize,
    steps: usize,
    units: usize,
    backward: bool,
    packed_len: usize,
}

impl Lstm {
    pub fn new(machine: &Machine, call: &Call, backward: bool) -> Self {
        let (shape, units) = (call.inputs[0].shape, call.inputs[call.inputs.len() - 1].shape[0]);
        let (depth, columns) = if backward { (4 * units, units) } else { (units, 4 * units) };
        Self {
            batch: shape[0],
            steps: shape[1],
            units,
            backward,
            packed_len: panel::packed_len(machine.isa, depth, columns),
        }
    }

    /// `c = a * packed kernel` for `count` sequences. `a` is its first row and its width, and `c`
    /// also has the step to the next sequence. With no first row, the result is zero.
    unsafe fn multiply(
        &self,
        isa: Isa,
        at: Operands,
        count: usize,
        a: (Option<*const f32>, usize),
        c: (*mut f32, usize, usize),
    ) {
        let ((first, depth), (c, columns, c_step)) = (a, c);
        let runs = [Run { a: 0, b: 0, len: if first.is_some() { depth } else { 0 } }];
        let rows = Rows {
            groups: 1,
            per_group: count,
            a: first.unwrap_or(c),
            a_steps: [0, self.steps * depth],
            c,
            c_steps: [0, c_step],
        };
        // SAFETY: the caller's promise.
        unsafe { Product::packed(isa, &runs, at.scratch.cast(), depth, columns).run(isa, &rows) }
    }

    /// # Safety
    /// `at` holds the operands with the kernel packed, and no other thread has these sequences.
    unsafe fn forward(&self, isa: Isa, at: Operands, sequences: Range<usize>) {
        let (units, states, gates) = (self.units, at.output::<f32>(0), at.output::<f32>(1));
        for step in 0..self.steps {
            let first = sequences.start * self.steps + step;
            // SAFETY: the caller's promise.
            unsafe {
                let previous = (step > 0).then(|| states.add((first - 1) * units).cast_const());
                let sums = (gates.add(first * 4 * units), 4 * units, self.steps * 4 * units);
                self.multiply(isa, at, sequences.len(), (previous, units), sums);
                for sequence in sequences.clone() {
                    dispatch!(isa, V => self.cell::<V>(at, sequence * self.steps + step, step == 0));
                }
            }
        }
    }

    /// Finishes one step of one sequence, whose gates hold the recurrent sums.
    #[inline(always)]
    unsafe fn cell<V: Vector>(&self, at: Operands, row: usize, is_first: bool) {
        let units = self.units;
        // SAFETY: the caller's promise; each access is clipped to the row.
        unsafe {
            let (projected, gates) =
                (at.input::<f32>(0).add(row * 4 * units), at.output::<f32>(1).add(row * 4 * units));
            let (state, cell) = (at.output::<f32>(0).add(row * units), at.output::<f32>(2).add(row * units));
            // Short loops, one for each function, let the processor overlap their long chains.
            macro_rules! activate {
                ($gates:expr, $function:path) => {
                    let end = $gates.end * units;
                    for place in ($gates.start * units..end).step_by(V::LANES) {
                        let sum = V::load_some(gates.add(place), end - place)
                            + V::load_some(projected.add(place), end - place);
                        $function(sum).store_some(gates.add(place), end - place);
                    }
                };
            }
            activate!(0..2, math::sigmoid);
            activate!(2..3, math::tanh);
            activate!(3..4, math::sigmoid);
            for unit in (0..units).step_by(V::LANES) {
                let lanes = units - unit;
                let [input, forget, candidate, output] = load_gates::<V>(gates.add(unit), units, lanes);
                let previous =
                    if is_first { V::splat(0.0) } else { V::load_some(cell.add(unit).sub(units), lanes) };
                let now = forget.mul_add(previous, input * candidate);
                now.store_some(cell.add(unit), lanes);
                (output * math::tanh(now)).store_some(state.add(unit), lanes);
            }
        }
    }

    /// The gradients that one sequence carries to its previous step: of the state, then of the cell.
    fn carried(&self, at: Operands, sequence: usize) -> *mut f32 {
        at.scratch.cast::<f32>().wrapping_add(self.packed_len + sequence * 2 * padded(self.units))
    }

    /// # Safety
    /// As for [`forward`](Self::forward).
    unsafe fn backward(&self, isa: Isa, at: Operands, sequences: Range<usize>) {
        let (units, carried, carried_step) =
            (self.units, self.carried(at, sequences.start), 2 * padded(self.units));
        // SAFETY: the caller's promise.
        unsafe {
            part_mut(carried, 0, sequences.len() * carried_step).fill(0.0);
            for step in (0..self.steps).rev() {
                for sequence in sequences.clone() {
                    dispatch!(isa, V => self.cell_gradient::<V>(at, sequence, step));
                }
                if step > 0 {
                    let of_gates = at.output::<f32>(0).add((sequences.start * self.steps + step) * 4 * units);
                    // The packed kernel's padding is zeros, so whole vectors can be written.
                    let columns = units.next_multiple_of(isa.lanes());
                    self.multiply(
                        isa,
                        at,
                        sequences.len(),
                        (Some(of_gates), 4 * units),
                        (carried, columns, carried_step),
                    );
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn cell_gradient<V: Vector>(&self, at: Operands, sequence: usize, step: usize) {
        let (units, row, one) = (self.units, sequence * self.steps + step, V::splat(1.0));
        for unit in (0..units).step_by(V::LANES) {
            // SAFETY: the caller's promise; each access is clipped to the row, or is in padded scratch.
            unsafe {
                let (lanes, carried, cell) = (
                    units - unit,
                    self.carried(at, sequence).add(unit),
                    at.input::<f32>(2).add(row * units + unit),
                );
                let [input, forget, candidate, output] =
                    load_gates::<V>(at.input::<f32>(1).add(row * 4 * units + unit), units, lanes);
                let previous = if step == 0 { V::splat(0.0) } else { V::load_some(cell.sub(units), lanes) };
                let squashed = math::tanh(V::load_some(cell, lanes));
                let of_state =
                    V::load_some(at.input::<f32>(0).add(row * units + unit), lanes) + V::load(carried);
                let of_cell = (of_state * output)
                    .mul_add(one - squashed * squashed, V::load(carried.add(padded(units))));
                (of_cell * forget).store(carried.add(padded(units)));
                let of_gates = [
                    of_cell * candidate * input * (one - input),
                    of_cell * previous * forget * (one - forget),
                    of_cell * input * (one - candidate * candidate),
                    of_state * squashed * output * (one - output),
                ];
                for gate in 0..4 {
                    of_gates[gate]
                        .store_some(at.output::<f32>(0).add((row * 4 + gate) * units + unit), lanes);
                }
            }
        }
    }
}

/// # Safety
/// `lanes` floats, or a whole vector, can be read at `first` and at three more places `units` apart.
#[inline(always)]
unsafe fn load_gates<V: Vector>(first: *const f32, units: usize, lanes: usize) -> [V; 4] {
    let mut gates = [V::splat(0.0); 4];
    for gate in 0..4 {
        // SAFETY: the caller's promise.
        gates[gate] = unsafe { V::load_some(first.add(gate * units), lanes) };
    }
    gates
}

impl Routine for Lstm {
    fn scratch_bytes(&self) -> usize {
        (self.packed_len + if self.backward { self.batch * 2 * padded(self.units) } else { 0 })
            * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, units, first) = (machine.isa, self.units, at.input(at.inputs.len() - 1));
        let (kernel, depth, columns) = match self.backward {
            false => (Matrix { first, row_step: 4 * units, column_step: 1 }, units, 4 * units),
            true => (Matrix { first, row_step: 1, column_step: 4 * units }, 4 * units, units),
        };
        let workers = machine.workers((self.batch * self.steps * units).saturating_mul(units / 4 + 8));
        // Enough sequences to share each read of the kernel, and few enough to stay in cache.
        let per_task = self.batch.div_ceil(workers * self.batch.div_ceil(48 * workers)).next_multiple_of(2);
        // SAFETY: the scratch starts with room for the packed kernel, and each task has its own sequences.
        unsafe {
            panel::pack(isa, kernel, depth, columns, at.scratch.cast(), depth);
            machine.parallel(workers, self.batch.div_ceil(per_task), &|task, _| {
                let sequences = task * per_task..self.batch.min((task + 1) * per_task);
                if self.backward {
                    self.backward(isa, at, sequences)
                } else {
                    self.forward(isa, at, sequences)
                }
            });
        }
        Ok(())
    }
}
