//! The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
//!
//! Sequences do not depend on each other, so each thread takes some through all their steps and
//! never waits. The recurrent kernel is packed once.

#[cfg(test)]
mod tests;

use core::ops::Range;

use super::{Isa, Machine, Operands, Routine, matmul::{prefetch::{Ahead, FAR, Purpose}, panel::{self, Matrix, Product, Repeat, Rows, Run}}, padded, part_mut, simd::{Vector, math}};
use crate::{Result, backend::Call, op::Cell};

// The inputs that both directions have.
const KERNEL: usize = 1;
const FIRST_STATE: usize = 2;
const FIRST_CELL: usize = 3;
const MASK: usize = 4;
/// Going forwards a GRU's bias, and going backwards the gradient of an LSTM's cells.
const EXTRA: usize = 5;

/// Enough sequences to share each read of the kernel, and few enough to stay in cache.
const TASK_SEQUENCES: usize = 48;

/// The sums, over all steps of all sequences, from which each step's operands are prefetched.
const PREFETCHED_SUMS: usize = 4 * FAR;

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
    workers: usize,
    /// The sequences of a task.
    per_task: usize,
    packed_len: usize,
    /// Each worker packs a small kernel for itself, which is quicker than sharing lines that another has
    /// just written. A large one is packed once, ahead of the workers' scratch.
    shares_kernel: bool,
    /// The floats from one worker's scratch to the next.
    worker_step: usize,
}

/// What one task has.
struct Task<'a> {
    isa: Isa,
    at: Operands<'a>,
    sequences: Range<usize>,
    packed: *const f32,
    /// For each sequence, the gradients that it carries to its previous step: of the state, then of the cell.
    carried: *mut f32,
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
        let (batch, steps, shares_kernel) = (shape[0], shape[1], packed_len >= FAR);
        let workers =
            machine.workers((batch * steps * sums).saturating_mul(units / 16 + 2)).min(batch.div_ceil(2));
        let per_task = batch.div_ceil(workers * batch.div_ceil(TASK_SEQUENCES * workers)).next_multiple_of(2);
        let carried_len = if backward { per_task * 2 * padded(units) } else { 0 };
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
            per_task,
            packed_len,
            shares_kernel,
            worker_step,
        }
    }

    /// Has `ahead` fetch one step of an operand that has `len` floats for each, if the sequences are long.
    fn fetch(
        &self,
        ahead: &mut Ahead,
        task: &Task,
        purpose: Purpose,
        all: *const f32,
        step: usize,
        len: usize,
    ) {
        let (first, bytes) =
            (all.wrapping_add((task.sequences.start * self.steps + step) * len), len * size_of::<f32>());
        if self.batch * self.steps * self.sums >= PREFETCHED_SUMS {
            ahead.add(purpose, first.cast(), [task.sequences.len(), bytes], self.steps * bytes);
        }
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
    unsafe fn forward(&self, task: &Task) {
        let &Task { isa, at, ref sequences, packed, .. } = task;
        for step in 0..self.steps {
            let previous = self.before(at, at.output(0), FIRST_STATE, sequences.start, step).0;
            let runs = [Run { a: 0, b: 0, len: if previous.is_some() { self.units } else { 0 } }];
            let c = at.output::<f32>(2).wrapping_add((sequences.start * self.steps + step) * self.sums);
            let (a_steps, c_steps) =
                ([0, self.units * if step == 0 { 1 } else { self.steps }], [0, self.steps * self.sums]);
            let rows =
                Rows { groups: 1, per_group: sequences.len(), a: previous.unwrap_or(c), a_steps, c, c_steps };
            let mut ahead = Ahead::default();
            if step + 1 < self.steps {
                self.fetch(&mut ahead, task, Purpose::Writing, at.output(2), step + 1, self.sums);
            }
            for output in 0..if self.cell == Cell::Simple { 1 } else { 2 } {
                self.fetch(&mut ahead, task, Purpose::Writing, at.output(output), step, self.units);
            }
            self.fetch(&mut ahead, task, Purpose::Reading, at.input(0), step, self.sums);
            // SAFETY: the caller's promise.
            unsafe {
                Product::packed(isa, &runs, packed, self.units, self.sums).run_with(
                    isa,
                    &rows,
                    Repeat::ONCE,
                    &mut ahead,
                );
                sequences
                    .clone()
                    .for_each(|sequence| dispatch!(isa, V => self.finish_step::<V>(at, sequence, step)));
            }
        }
    }

    /// Finishes one step of one sequence, whose gates hold the recurrent sums.
    ///
    /// # Safety
    /// `at` holds the forward operands, the sequence's earlier steps are finished, and no other thread has it.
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

    /// # Safety
    /// As for [`forward`](Self::forward).
    unsafe fn backward(&self, task: &Task) {
        let &Task { isa, at, ref sequences, packed, carried: c } = task;
        let (units, c_step, width) = (self.units, 2 * padded(self.units), panel::width(isa));
        let carried = |sequence: usize| c.wrapping_add((sequence - sequences.start) * c_step);
        // A run for each gate, so that the fetches come between them.
        let runs: [Run; 4] =
            core::array::from_fn(|gate| Run { a: gate * units, b: gate * units * width, len: units });
        let of_sums = usize::from(self.cell == Cell::Gru);
        // The packed kernel's padding is zeros, so whole vectors can be written.
        let product = Product {
            accumulate: true,
            ..Product::packed(
                isa,
                &runs[..self.cell.gates()],
                packed,
                self.sums,
                units.next_multiple_of(isa.lanes()),
            )
        };
        // SAFETY: the caller's promise.
        unsafe {
            part_mut(c, 0, sequences.len() * c_step).fill(0.0);
            for step in (0..self.steps).rev() {
                for sequence in sequences.clone() {
                    dispatch!(isa, V => self.step_gradient::<V>(at, sequence, step, carried(sequence)));
                }
                let mut ahead = match step.checked_sub(1) {
                    Some(next) => self.ahead_of_gradient(task, next),
                    None if self.has[FIRST_STATE] => Ahead::default(),
                    None => break,
                };
                let a = at.output::<f32>(of_sums).add((sequences.start * self.steps + step) * self.sums);
                let a_steps = [0, self.steps * self.sums];
                let rows =
                    Rows { groups: 1, per_group: sequences.len(), a, a_steps, c, c_steps: [0, c_step] };
                product.run_with(isa, &rows, Repeat::ONCE, &mut ahead);
            }
            for first in [FIRST_STATE, FIRST_CELL].into_iter().filter(|&first| self.has[first]) {
                for sequence in sequences.clone() {
                    let from = carried(sequence).add((first - FIRST_STATE) * padded(units));
                    at.output::<f32>(first).add(sequence * units).copy_from_nonoverlapping(from, units);
                }
            }
        }
    }

    /// What [`step_gradient`](Self::step_gradient) will read and write at `step`.
    fn ahead_of_gradient(&self, task: &Task, step: usize) -> Ahead {
        let (at, before, mut ahead) = (task.at, step.saturating_sub(1), Ahead::default());
        for output in 0..=usize::from(self.cell == Cell::Gru) {
            self.fetch(&mut ahead, task, Purpose::Writing, at.output(output), step, self.sums);
        }
        let mut read =
            |input, step, len| self.fetch(&mut ahead, task, Purpose::Reading, at.input(input), step, len);
        read(0, step, self.units);
        read(8, step, self.sums);
        match self.cell {
            Cell::Simple => {}
            Cell::Lstm => read(7, before, self.units),
            Cell::Gru => {
                read(6, before, self.units);
                read(7, step, self.units);
            }
        }
        ahead
    }

    /// Writes the gradients of one step's sums, and leaves in `carried` what passes around the product.
    ///
    /// # Safety
    /// `at` holds the gradient's operands, no other thread has this sequence, and `carried` is its scratch.
    #[inline(always)]
    unsafe fn step_gradient<V: Vector>(&self, at: Operands, sequence: usize, step: usize, carried: *mut f32) {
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
                let (lanes, place, carried) = (units - unit, row * self.sums + unit, carried.add(unit));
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
        (if self.shares_kernel { self.packed_len } else { 0 } + self.workers * self.worker_step)
            * size_of::<f32>()
    }

    fn scratch_shares(&self) -> usize {
        if self.shares_kernel { 1 } else { self.workers }
    }

    fn space_shares(&mut self, bytes: usize) {
        self.worker_step = bytes / size_of::<f32>();
    }

    unsafe fn run(&self, machine: &Machine, at: Operands) -> Result<()> {
        let (isa, units, sums, scratch) = (machine.isa, self.units, self.sums, at.scratch.cast::<f32>());
        let ([row_step, column_step], depth, columns) =
            if self.backward { ([1, sums], sums, units) } else { ([sums, 1], units, sums) };
        // SAFETY: the scratch has room for the packed kernels, and each task has its own columns or sequences.
        unsafe {
            let pack = |columns: Range<usize>, to: *mut f32| {
                let from = Matrix {
                    first: at.input::<f32>(KERNEL).add(columns.start * column_step),
                    row_step,
                    column_step,
                };
                panel::pack(isa, from, depth, columns.len(), to.add(columns.start * depth), depth);
            };
            if self.shares_kernel {
                machine.split(columns, panel::width(isa), self.packed_len / 2, &|columns| {
                    pack(columns, scratch)
                });
            }
            machine.share(self.workers, self.batch.div_ceil(self.per_task), &|claims, worker| {
                let own = scratch.add(worker * self.worker_step);
                let (packed, carried) =
                    (if self.shares_kernel { scratch } else { own }, own.add(self.packed_len));
                for (done, index) in claims.enumerate() {
                    if done == 0 && !self.shares_kernel {
                        pack(0..columns, packed);
                    }
                    let sequences = index * self.per_task..self.batch.min((index + 1) * self.per_task);
                    let task = Task { isa, at, sequences, packed, carried };
                    if self.backward { self.backward(&task) } else { self.forward(&task) }
                }
            });
        }
        Ok(())
    }
}
