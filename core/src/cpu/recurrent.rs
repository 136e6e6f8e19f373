//! The recurrences of the LSTM, the GRU and the plain RNN, and their gradients.
//!
//! Sequences are independent, so each thread takes some of them through all time steps without
//! synchronising. A step is one GEMM with the recurrent kernel, which is packed once, followed by
//! the gates' elementwise arithmetic.

#[cfg(test)]
mod tests;

use core::ops::Range;

use super::{
    Isa, Machine, Operands, Routine,
    matmul::{
        panel::{self, Gemm, Matrix, Repeat, Rows, Run},
        prefetch::{L2_FLOATS, Prefetcher, Purpose},
    },
    padded,
    simd::{Vector, math},
    slice_at_mut,
};
use crate::{Result, backend::Call, op::Cell};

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
    /// For each sequence, the gradients that it carries to its previous step: of the state, then of the cell.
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
    pub fn new(machine: &Machine, cell: Cell, call: &Call, backward: bool) -> Self {
        let shape = call.inputs[0].shape;
        let kernel = call.inputs[KERNEL].shape;
        let units = kernel[0];
        let sums = kernel[1];
        let has = core::array::from_fn(|input| call.inputs[input].shape.size() > 0);
        let (depth, columns) = if backward { (sums, units) } else { (units, sums) };
        let packed_len = panel::packed_len(machine.isa, depth, columns);
        let batch = shape[0];
        let steps = shape[1];
        let shares_kernel = packed_len >= L2_FLOATS;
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
        if self.batch * self.steps * self.sums >= PREFETCHED_SUMS {
            prefetcher.add(purpose, first.cast(), [task.sequences.len(), bytes], self.steps * bytes);
        }
    }

    /// Row `index` of an optional input.
    #[inline(always)]
    fn optional(&self, operands: Operands, input: usize, index: usize) -> OptionalRow {
        OptionalRow(self.has[input].then(|| operands.input::<f32>(input).wrapping_add(index * self.units)))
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
            _ => OptionalRow(Some(all.wrapping_add((sequence * self.steps + step - 1) * self.units))),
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

    /// # Safety
    /// `operands` must be valid with the kernel packed, and no other thread may use these sequences.
    unsafe fn forward(&self, task: &Task) {
        let &Task { isa, operands, ref sequences, packed, .. } = task;
        for step in 0..self.steps {
            let previous = self.before(operands, operands.output(0), FIRST_STATE, sequences.start, step).0;
            let runs = [Run { a: 0, b: 0, len: if previous.is_some() { self.units } else { 0 } }];
            let c = operands.output::<f32>(2).wrapping_add((sequences.start * self.steps + step) * self.sums);
            let a_steps = [0, self.units * if step == 0 { 1 } else { self.steps }];
            let c_steps = [0, self.steps * self.sums];
            let rows =
                Rows { groups: 1, per_group: sequences.len(), a: previous.unwrap_or(c), a_steps, c, c_steps };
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
            self.prefetch(&mut prefetcher, task, Purpose::Reading, operands.input(0), step, self.sums);
            // SAFETY: the GEMM reads these sequences' previous states and writes their gates at
            // this step, which only this thread uses. Earlier steps are finished.
            unsafe {
                Gemm::packed(isa, &runs, packed, self.units, self.sums).run_with(
                    isa,
                    &rows,
                    Repeat::ONCE,
                    &mut prefetcher,
                );
                sequences.clone().for_each(
                    |sequence| dispatch!(isa, V => self.finish_step::<V>(operands, sequence, step)),
                );
            }
        }
    }

    /// Finishes one step of one sequence, whose gates hold the recurrent sums.
    ///
    /// # Safety
    /// `operands` must be valid for the forward pass, the sequence's earlier steps are finished, and no other thread may use it.
    #[inline(always)]
    unsafe fn finish_step<V: Vector>(&self, operands: Operands, sequence: usize, step: usize) {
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
    /// `operands` must be valid for the backward pass, with the kernel packed, and no other thread
    /// may use these sequences or `carried`.
    unsafe fn backward(&self, task: &Task) {
        let &Task { isa, operands, ref sequences, packed, carried: c } = task;
        let units = self.units;
        let c_step = 2 * padded(self.units);
        let width = panel::width(isa);
        let carried = |sequence: usize| c.wrapping_add((sequence - sequences.start) * c_step);
        // One run for each gate, so that prefetches are issued between them.
        let runs: [Run; 4] =
            core::array::from_fn(|gate| Run { a: gate * units, b: gate * units * width, len: units });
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
                    dispatch!(isa, V => self.step_gradient::<V>(operands, sequence, step, carried(sequence)));
                }
                let mut prefetcher = match step.checked_sub(1) {
                    Some(next) => self.gradient_prefetches(task, next),
                    None if self.has[FIRST_STATE] => Prefetcher::default(),
                    None => break,
                };
                let a =
                    operands.output::<f32>(of_sums).add((sequences.start * self.steps + step) * self.sums);
                let a_steps = [0, self.steps * self.sums];
                let rows =
                    Rows { groups: 1, per_group: sequences.len(), a, a_steps, c, c_steps: [0, c_step] };
                gemm.run_with(isa, &rows, Repeat::ONCE, &mut prefetcher);
            }
            for first in [FIRST_STATE, FIRST_CELL].into_iter().filter(|&first| self.has[first]) {
                for sequence in sequences.clone() {
                    let from = carried(sequence).add((first - FIRST_STATE) * padded(units));
                    operands.output::<f32>(first).add(sequence * units).copy_from_nonoverlapping(from, units);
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
            self.prefetch(&mut prefetcher, task, Purpose::Writing, operands.output(output), step, self.sums);
        }
        let mut read = |input, step, len| {
            self.prefetch(&mut prefetcher, task, Purpose::Reading, operands.input(input), step, len)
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
    /// `operands` must be valid for the backward pass, no other thread may use this sequence, and `carried` is its scratch.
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
                        V::load_some(operands.input::<f32>(SAVED_GATES).add(place + $index * units), lanes)
                    };
                }
                macro_rules! write {
                    ($output:literal: $($index:literal $gradient:expr),+) => {{
                        $((if is_masked { zero } else { $gradient }).store_some(operands.output::<f32>($output).add(place + $index * units), lanes);)+
                    }};
                }
                let of_state =
                    V::load_some(operands.input::<f32>(0).add(row * units + unit), lanes) + V::load(carried);
                let mut direct = zero;
                match self.cell {
                    Cell::Simple => write!(0: 0 of_state * (one - gate!(0) * gate!(0))),
                    Cell::Gru => {
                        let update = gate!(0);
                        let reset = gate!(1);
                        let candidate = gate!(2);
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
                        direct = of_state * update;
                    }
                    Cell::Lstm => {
                        let input = gate!(0);
                        let forget = gate!(1);
                        let candidate = gate!(2);
                        let output = gate!(3);
                        let squashed = math::tanh(V::load_some(cells.add(row * units + unit), lanes));
                        let passed = V::load(carried.add(padded(units)))
                            + self.optional(operands, EXTRA, row).load(unit, lanes);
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
                if is_masked { of_state } else { direct }.store(carried);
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

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let isa = machine.isa;
        let units = self.units;
        let sums = self.sums;
        let scratch = operands.scratch.cast::<f32>();
        let ([row_step, column_step], depth, columns) =
            if self.backward { ([1, sums], sums, units) } else { ([sums, 1], units, sums) };
        // SAFETY: the scratch has room for the packed kernels, and each task has its own columns or sequences.
        unsafe {
            let pack = |columns: Range<usize>, to: *mut f32| {
                let from = Matrix {
                    first: operands.input::<f32>(KERNEL).add(columns.start * column_step),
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
                let packed = if self.shares_kernel { scratch } else { own };
                let carried = own.add(self.packed_len);
                for (done, index) in claims.enumerate() {
                    if done == 0 && !self.shares_kernel {
                        pack(0..columns, packed);
                    }
                    let sequences = index * self.per_task..self.batch.min((index + 1) * self.per_task);
                    let task = Task { isa, operands, sequences, packed, carried };
                    if self.backward { self.backward(&task) } else { self.forward(&task) }
                }
            });
        }
        Ok(())
    }
}
