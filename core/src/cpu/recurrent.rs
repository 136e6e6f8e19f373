//! The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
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
use crate::{Result, backend::Call, op::Cell};

// The inputs that both directions have.
const KERNEL: usize = 1;
const FIRST_STATE: usize = 2;
const FIRST_CELL: usize = 3;
const MASK: usize = 4;
/// Going forwards a GRU's bias, and going backwards the gradient of an LSTM's cells.
const EXTRA: usize = 5;

pub(super) struct Recurrent {
    cell: Cell,
    batch: usize,
    steps: usize,
    units: usize,
    /// The sums of one step of one sequence: the units times the gates.
    sums: usize,
    /// Which of the inputs are there.
    has: [bool; 6],
    backward: bool,
    packed_len: usize,
}

/// A row of `units` floats that may be absent, and then reads as zeros.
#[derive(Clone, Copy)]
struct Row(Option<*const f32>);

impl Row {
    /// # Safety
    /// The row, if there is one, has `lanes` floats or a whole vector from `unit` on.
    #[inline(always)]
    unsafe fn load<V: Vector>(self, unit: usize, lanes: usize) -> V {
        match self.0 {
            // SAFETY: the caller's promise.
            Some(row) => unsafe { V::load_some(row.add(unit), lanes) },
            None => V::splat(0.0),
        }
    }
}

impl Recurrent {
    pub fn new(machine: &Machine, cell: Cell, call: &Call, backward: bool) -> Self {
        let (shape, kernel) = (call.inputs[0].shape, call.inputs[KERNEL].shape);
        let (units, sums, has) =
            (kernel[0], kernel[1], core::array::from_fn(|input| call.inputs[input].shape.size() > 0));
        let (depth, columns) = if backward { (sums, units) } else { (units, sums) };
        let packed_len = panel::packed_len(machine.isa, depth, columns);
        Self { cell, batch: shape[0], steps: shape[1], units, sums, has, backward, packed_len }
    }

    /// Row `index` of an optional input.
    #[inline(always)]
    fn optional(&self, at: Operands, input: usize, index: usize) -> Row {
        Row(self.has[input].then(|| at.input::<f32>(input).wrapping_add(index * self.units)))
    }

    /// What came before a step: the previous row of `all`, or the sequence's row of input `first`.
    #[inline(always)]
    fn before(&self, at: Operands, all: *const f32, first: usize, sequence: usize, step: usize) -> Row {
        match step {
            0 => self.optional(at, first, sequence),
            _ => Row(Some(all.wrapping_add((sequence * self.steps + step - 1) * self.units))),
        }
    }

    /// # Safety
    /// `at` holds the operands, and the row exists.
    #[inline(always)]
    unsafe fn is_masked(&self, at: Operands, row: usize) -> bool {
        // SAFETY: the caller's promise.
        self.has[MASK] && !unsafe { *at.input::<bool>(MASK).add(row) }
    }

    /// # Safety
    /// `at` holds the operands with the kernel packed, and no other thread has these sequences.
    unsafe fn forward(&self, isa: Isa, at: Operands, sequences: Range<usize>) {
        for step in 0..self.steps {
            let previous = self.before(at, at.output(0), FIRST_STATE, sequences.start, step).0;
            let runs = [Run { a: 0, b: 0, len: if previous.is_some() { self.units } else { 0 } }];
            let c = at.output::<f32>(2).wrapping_add((sequences.start * self.steps + step) * self.sums);
            let (a_steps, c_steps) =
                ([0, self.units * if step == 0 { 1 } else { self.steps }], [0, self.steps * self.sums]);
            let rows =
                Rows { groups: 1, per_group: sequences.len(), a: previous.unwrap_or(c), a_steps, c, c_steps };
            // SAFETY: the caller's promise.
            unsafe {
                Product::packed(isa, &runs, at.scratch.cast(), self.units, self.sums).run(isa, &rows);
                sequences
                    .clone()
                    .for_each(|sequence| dispatch!(isa, V => self.finish_step::<V>(at, sequence, step)));
            }
        }
    }

    /// Finishes one step of one sequence, whose gates hold the recurrent sums.
    #[inline(always)]
    unsafe fn finish_step<V: Vector>(&self, at: Operands, sequence: usize, step: usize) {
        let (units, row) = (self.units, sequence * self.steps + step);
        let old_state = self.before(at, at.output(0), FIRST_STATE, sequence, step);
        let old_cell = self.before(at, at.output(1), FIRST_CELL, sequence, step);
        let (state, cell) =
            (at.output::<f32>(0).wrapping_add(row * units), at.output::<f32>(1).wrapping_add(row * units));
        // SAFETY: the caller's promise; each access is clipped to its row.
        unsafe {
            let (projected, gates) =
                (at.input::<f32>(0).add(row * self.sums), at.output::<f32>(2).add(row * self.sums));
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
            let is_masked = self.is_masked(at, row);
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
                        let sum = gate!(2) + self.optional(at, EXTRA, 0).load(unit, lanes);
                        let candidate = math::tanh(
                            gate!(1).mul_add(sum, V::load_some(projected.add(2 * units + unit), lanes)),
                        );
                        sum.store_some(cell.add(unit), lanes);
                        candidate.store_some(gates.add(2 * units + unit), lanes);
                        gate!(0).mul_add(old_state.load::<V>(unit, lanes) - candidate, candidate)
                    }
                    Cell::Lstm => {
                        let old = old_cell.load(unit, lanes);
                        let new = if is_masked { old } else { gate!(1).mul_add(old, gate!(0) * gate!(2)) };
                        new.store_some(cell.add(unit), lanes);
                        gate!(3) * math::tanh(new)
                    }
                };
                if is_masked { old_state.load(unit, lanes) } else { new_state }
                    .store_some(state.add(unit), lanes);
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
        let (units, c, c_step) = (self.units, self.carried(at, sequences.start), 2 * padded(self.units));
        let (runs, of_sums) =
            ([Run { a: 0, b: 0, len: self.sums }], at.output::<f32>(usize::from(self.cell == Cell::Gru)));
        // The packed kernel's padding is zeros, so whole vectors can be written.
        let product =
            Product::packed(isa, &runs, at.scratch.cast(), self.sums, units.next_multiple_of(isa.lanes()));
        // SAFETY: the caller's promise.
        unsafe {
            part_mut(c, 0, sequences.len() * c_step).fill(0.0);
            for step in (0..self.steps).rev() {
                sequences
                    .clone()
                    .for_each(|sequence| dispatch!(isa, V => self.step_gradient::<V>(at, sequence, step)));
                if step > 0 || self.has[FIRST_STATE] {
                    let (a, a_steps) = (
                        of_sums.add((sequences.start * self.steps + step) * self.sums),
                        [0, self.steps * self.sums],
                    );
                    let rows =
                        Rows { groups: 1, per_group: sequences.len(), a, a_steps, c, c_steps: [0, c_step] };
                    Product { accumulate: true, ..product }.run(isa, &rows);
                }
            }
            for first in [FIRST_STATE, FIRST_CELL].into_iter().filter(|&first| self.has[first]) {
                for sequence in sequences.clone() {
                    let carried = self.carried(at, sequence).add((first - FIRST_STATE) * padded(units));
                    at.output::<f32>(first).add(sequence * units).copy_from_nonoverlapping(carried, units);
                }
            }
        }
    }

    /// Writes the gradients of one step's sums, and leaves in `carried` what passes around the product.
    #[inline(always)]
    unsafe fn step_gradient<V: Vector>(&self, at: Operands, sequence: usize, step: usize) {
        let (units, row, zero, one) =
            (self.units, sequence * self.steps + step, V::splat(0.0), V::splat(1.0));
        let (states, cells) = (at.input::<f32>(6), at.input::<f32>(7));
        let (old_state, old_cell) = (
            self.before(at, states, FIRST_STATE, sequence, step),
            self.before(at, cells, FIRST_CELL, sequence, step),
        );
        // SAFETY: the caller's promise; each access is clipped to its row, or is in padded scratch.
        unsafe {
            let is_masked = self.is_masked(at, row);
            for unit in (0..units).step_by(V::LANES) {
                let (lanes, place, carried) =
                    (units - unit, row * self.sums + unit, self.carried(at, sequence).add(unit));
                macro_rules! gate {
                    ($index:literal) => {
                        V::load_some(at.input::<f32>(8).add(place + $index * units), lanes)
                    };
                }
                macro_rules! write {
                    ($output:literal: $($index:literal $gradient:expr),+) => {{
                        $((if is_masked { zero } else { $gradient }).store_some(at.output::<f32>($output).add(place + $index * units), lanes);)+
                    }};
                }
                let of_state =
                    V::load_some(at.input::<f32>(0).add(row * units + unit), lanes) + V::load(carried);
                let mut around = zero;
                match self.cell {
                    Cell::Simple => write!(0: 0 of_state * (one - gate!(0) * gate!(0))),
                    Cell::Gru => {
                        let (update, reset, candidate) = (gate!(0), gate!(1), gate!(2));
                        let of_candidate = of_state * (one - update) * (one - candidate * candidate);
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
                        around = of_state * update;
                    }
                    Cell::Lstm => {
                        let (input, forget, candidate, output) = (gate!(0), gate!(1), gate!(2), gate!(3));
                        let squashed = math::tanh(V::load_some(cells.add(row * units + unit), lanes));
                        let passed = V::load(carried.add(padded(units)))
                            + self.optional(at, EXTRA, row).load(unit, lanes);
                        let of_cell = (of_state * output).mul_add(one - squashed * squashed, passed);
                        if is_masked { passed } else { of_cell * forget }.store(carried.add(padded(units)));
                        write!(0:
                            0 of_cell * candidate * input * (one - input),
                            1 of_cell * old_cell.load(unit, lanes) * forget * (one - forget),
                            2 of_cell * input * (one - candidate * candidate),
                            3 of_state * squashed * output * (one - output)
                        );
                    }
                }
                if is_masked { of_state } else { around }.store(carried);
            }
        }
    }
}

impl Routine for Recurrent {
    fn scratch_bytes(&self) -> usize {
        (self.packed_len + if self.backward { self.batch * 2 * padded(self.units) } else { 0 })
            * size_of::<f32>()
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, units, sums, first) = (machine.isa, self.units, self.sums, at.input(KERNEL));
        let (kernel, depth, columns) = match self.backward {
            false => (Matrix { first, row_step: sums, column_step: 1 }, units, sums),
            true => (Matrix { first, row_step: 1, column_step: sums }, sums, units),
        };
        let workers = machine.workers((self.batch * self.steps * sums).saturating_mul(units / 16 + 2));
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
