//! Runs a stage: each thread does a lane of single-threaded routines, one after another.

use alloc::{boxed::Box, vec::Vec};
use core::{
    cell::Cell,
    mem::MaybeUninit,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    levels::{Lanes, Role},
    lookahead::{BURST_LINES, Lookahead},
    slices::{Cut, Part},
};
use crate::{
    backend::{ALIGNMENT, Address, Fusion, OpCall, Work},
    cpu::{
        Machine, Operands, Routine,
        choose::{epilogue_of, flushes_denormals, routine_of},
        denormals::Flushing,
        fused::Program,
        machine::portion,
        matmul::{MatMul, OneBlock, OverlappedAdam},
        movement::index::RowsAt,
        slice_at,
    },
    dtype::DType,
    error::{Error, Result},
    op::{self, Op},
};

/// The most inputs and outputs that a member has: those of a matmul, and of its epilogue.
const MAX_OPERANDS: usize = 2 + Fusion::MAX_TERMS + Fusion::MAX_OUTPUTS;

pub(super) struct Stage {
    /// What the routines were prepared for. It has no threads to lend them.
    alone: Machine,
    lanes: Vec<Lane>,
    /// The bytes from one worker's scratch to the next.
    worker_step: usize,
}

#[derive(Default)]
struct Lane {
    pieces: Vec<Piece>,
    lookaheads: Vec<Lookahead>,
    /// The member that failed in this run, and why.
    failure: Cell<Option<(usize, Error)>>,
}

/// One lane's share of a member.
struct Piece {
    member: usize,
    routine: Box<dyn Routine>,
    flushes_denormals: bool,
    /// The member's among the stage's.
    inputs: Range<usize>,
    outputs: Range<usize>,
    /// How far into each input, and then into each output, the piece starts. A whole member has none.
    offsets: Vec<usize>,
}

impl Stage {
    pub fn new(machine: &Machine, works: &[&Work], layout: &Lanes) -> Self {
        let alone = Machine::new(machine.isa, None);
        let mut lanes = Vec::from_iter((0..layout.count).map(|_| Lane::default()));
        let [mut inputs, mut outputs] = [0..0, 0..0];
        let mut first_inputs = Vec::new();
        for (member, (&work, role)) in works.iter().zip(&layout.roles).enumerate() {
            let output_specs = work.output_specs();
            inputs = inputs.end..inputs.end + work.input_specs().count();
            outputs = outputs.end..outputs.end + output_specs.len();
            first_inputs.push(inputs.start);
            let piece = |routine, offsets| Piece {
                member,
                routine,
                flushes_denormals: flushes_denormals(work),
                inputs: inputs.clone(),
                outputs: outputs.clone(),
                offsets,
            };
            let cut = match role {
                Role::Sliced(cut) => cut,
                &Role::Whole(lane) => {
                    lanes[lane]
                        .pieces
                        .push(piece(routine_of(&alone, work), Vec::new()));
                    continue;
                }
            };
            assert!(inputs.len() + outputs.len() <= MAX_OPERANDS);
            for (index, lane) in lanes.iter_mut().enumerate().take(cut.rows) {
                let rows = portion(cut.rows, layout.count, index);
                let read = work.input_specs().zip(cut.inputs.iter().copied());
                let written = output_specs.iter().map(|&spec| (spec, Part::Rows));
                let offsets = read
                    .chain(written)
                    .map(|(spec, part)| cut.offset(spec, part, rows.start));
                let routine = routine_of_slice(&alone, work, cut, rows.clone());
                lane.pieces.push(piece(routine, offsets.collect()));
                lane.lookaheads
                    .extend(lookahead(works, layout, &first_inputs, member, rows));
            }
        }
        let pieces = lanes.iter().flat_map(|lane| &lane.pieces);
        let scratch = pieces.map(|piece| piece.routine.scratch_bytes()).max();
        Self {
            alone,
            lanes,
            worker_step: scratch.unwrap_or(0).next_multiple_of(ALIGNMENT),
        }
    }
}

/// For `rows` of a sliced member, if it gathers a batch.
fn lookahead(
    works: &[&Work],
    layout: &Lanes,
    first_inputs: &[usize],
    member: usize,
    rows: Range<usize>,
) -> Option<Lookahead> {
    let (call, Role::Sliced(cut)) = (works[member].call()?, &layout.roles[member]) else {
        return None;
    };
    match call.op {
        Op::RowsAt(_) => Lookahead::of_rows(call, first_inputs[member], cut, rows),
        Op::Take(_) => {
            let indices = lookahead(
                works,
                layout,
                first_inputs,
                layout.second_input_from[member]?,
                rows,
            )?;
            indices.through(call, first_inputs[member])
        }
        _ => None,
    }
}

fn routine_of_slice(
    alone: &Machine,
    work: &Work,
    cut: &Cut,
    rows: Range<usize>,
) -> Box<dyn Routine> {
    let slice = cut.slice(work, rows.len());
    let (Some(whole), Some(call)) = (work.call(), slice.call()) else {
        return routine_of(alone, &slice);
    };
    match &call.op {
        Op::MatMul(op) => matmul_of_slice(alone, op, [call, whole], epilogue_of(alone, &slice)),
        Op::RowsAt(op) => {
            let first = cut.offset(whole.outputs[0], Part::Rows, rows.start);
            Box::new(RowsAt::new(op, whole).for_bytes(first..first + call.outputs[0].bytes()))
        }
        _ => routine_of(alone, &slice),
    }
}

/// Never the routine for very few rows, which rounds otherwise than the whole would.
fn matmul_of_slice(
    alone: &Machine,
    op: &op::MatMul,
    [slice, whole]: [&OpCall; 2],
    epilogue: Option<Program>,
) -> Box<dyn Routine> {
    let isa = alone.isa;
    let is_float32 =
        !slice.is_mixed_precision && slice.inputs.iter().all(|input| input.dtype == DType::F32);
    match epilogue {
        Some(update) if is_float32 && OverlappedAdam::suits(isa, op, slice, &update) => {
            Box::new(OverlappedAdam::new(slice, whole, update))
        }
        _ if is_float32 && OneBlock::suits(isa, op, slice, epilogue.as_ref()) => {
            Box::new(OneBlock::new(isa, op, slice, epilogue))
        }
        _ => Box::new(MatMul::new(alone, op, slice, epilogue).for_slice_of(op, whole)),
    }
}

impl Lane {
    /// Stops at the first member that fails.
    ///
    /// # Safety
    /// `stage` must be the stage's valid operands, with scratch that no other thread uses.
    unsafe fn run(&self, alone: &Machine, stage: Operands) -> Result<(), (usize, Error)> {
        let mut lookaheads = &self.lookaheads[..];
        let mut rows_done = 0;
        for piece in &self.pieces {
            // SAFETY: these are the operands that both need.
            unsafe {
                piece
                    .run(alone, stage)
                    .map_err(|error| (piece.member, error))?;
                let mut lines = BURST_LINES;
                while let [next, rest @ ..] = lookaheads
                    && next.prefetch(stage.inputs, &mut rows_done, &mut lines)
                {
                    (lookaheads, rows_done) = (rest, 0);
                }
            }
        }
        Ok(())
    }
}

impl Piece {
    /// # Safety
    /// `stage` must be the stage's valid operands, with scratch that no other thread uses.
    unsafe fn run(&self, alone: &Machine, stage: Operands) -> Result<()> {
        let _flushing = self.flushes_denormals.then(Flushing::begin);
        let mut operands = Operands {
            inputs: &stage.inputs[self.inputs.clone()],
            outputs: &stage.outputs[self.outputs.clone()],
            scratch: stage.scratch,
        };
        let mut moved = [MaybeUninit::<Address>::uninit(); MAX_OPERANDS];
        if !self.offsets.is_empty() {
            let starts = operands.inputs.iter().chain(operands.outputs);
            for ((to, start), &offset) in moved.iter_mut().zip(starts).zip(&self.offsets) {
                to.write(start.wrapping_add(offset));
            }
            // SAFETY: there is an offset for each operand, and no more of them than the array holds.
            let moved = unsafe { slice_at(moved.as_ptr().cast(), 0, self.offsets.len()) };
            (operands.inputs, operands.outputs) = moved.split_at(self.inputs.len());
        }
        // SAFETY: these are the member's operands, or the parts of them that the routine was prepared for.
        unsafe { self.routine.run(alone, operands) }
    }
}

impl Routine for Stage {
    fn scratch_bytes(&self) -> usize {
        self.lanes.len() * self.worker_step
    }

    fn scratch_shares(&self) -> usize {
        self.lanes.len()
    }

    fn space_shares(&mut self, bytes: usize) {
        self.worker_step = bytes;
    }

    unsafe fn run(&self, machine: &Machine, operands: Operands) -> Result<()> {
        let count = self.lanes.len();
        let has_failed = AtomicBool::new(false);
        // SAFETY: a level has no two pieces in different lanes that use the same memory, unless both only read it.
        // Each lane, with its cell, is one task's, and each worker has its own scratch.
        unsafe {
            machine.parallel(count, count, &|lane, worker| {
                let operands = Operands {
                    scratch: operands.scratch.wrapping_add(worker * self.worker_step),
                    ..operands
                };
                let lane = &self.lanes[lane];
                if let Err(failure) = lane.run(&self.alone, operands) {
                    lane.failure.set(Some(failure));
                    has_failed.store(true, Relaxed);
                }
            });
        }
        if !has_failed.into_inner() {
            return Ok(());
        }
        // The earliest member's failure in its earliest rows, as if the members had run one by one.
        let failures = self.lanes.iter().filter_map(|lane| lane.failure.take());
        failures
            .min_by_key(|&(member, _)| member)
            .map_or(Ok(()), |(_, error)| Err(error))
    }
}
