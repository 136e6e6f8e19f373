//! Compiles a fusion's terms into instructions for the interpreter.

use alloc::{vec, vec::Vec};

use super::{
    BUFFER_FLOATS, FastPath, Instruction, MAX_SLOTS, Opcode, Program, STRIP_VECTORS, Slot,
    SlotKind, View,
    functions::{self, DIVISION, ONE_INSTRUCTION},
};
use crate::{
    backend::{Fusion, Term},
    cpu::Isa,
    op::{Binary, Function, Unary},
};

/// A term needs at most one slot, and an output two.
const _: () = assert!(Fusion::MAX_TERMS + 2 * Fusion::MAX_OUTPUTS <= MAX_SLOTS);

/// Inputs of at least this many elements are assumed to be in main memory.
pub(super) const MIN_PREFETCHED_LEN: usize = 1 << 19;

/// The most elements that are converted or broadcast at a time.
pub(super) const MAX_BLOCK: usize = 1024;

/// The estimated cycles to read or write one strip of a tensor.
const STREAM_CYCLES: usize = 12;

struct Compiler<'a> {
    fusion: &'a Fusion,
    kinds: Vec<SlotKind>,
    instructions: Vec<Instruction>,
    /// The slot that holds each term, if any does.
    homes: Vec<Option<u8>>,
    accumulator: Option<usize>,
}

impl Program {
    pub fn new(isa: Isa, fusion: &Fusion) -> Self {
        let homes = vec![None; fusion.terms.len()];
        let kinds = Vec::with_capacity(homes.len() + 1);
        let instructions = Vec::with_capacity(2 * homes.len());
        let mut compiler = Compiler {
            fusion,
            kinds,
            instructions,
            homes,
            accumulator: None,
        };
        compiler.compile();
        let Compiler {
            kinds,
            instructions,
            ..
        } = compiler;

        let strip = STRIP_VECTORS * isa.lanes();
        let streams = kinds.iter().filter(|kind| kind.is_stream()).count();
        let room = (BUFFER_FLOATS - (kinds.len() - streams) * strip) / streams;
        let block = (1 << room.ilog2())
            .min(MAX_BLOCK)
            .min(fusion.len.max(1).next_multiple_of(strip));
        let is_large = |kind: &SlotKind| {
            fusion.len >= MIN_PREFETCHED_LEN
                && matches!(kind, SlotKind::Input(_, view) if view.axes.rank == 1)
        };
        let prefetched = (0..)
            .zip(&kinds)
            .filter(|(_, kind)| is_large(kind))
            .map(|(slot, _)| slot)
            .collect();
        let mut used = 0;
        let slots = kinds
            .into_iter()
            .map(|kind| {
                let offset = used;
                used += if kind.is_stream() { block } else { strip };
                Slot { kind, offset }
            })
            .collect();
        let cycles = instructions
            .iter()
            .map(|instruction| cycles(instruction.opcode))
            .sum::<usize>()
            + STREAM_CYCLES * streams;
        let fast_path = FastPath::find(fusion);
        let cycles = fast_path.as_ref().map_or(cycles, FastPath::cycles);
        Self {
            len: fusion.len,
            fast_path,
            slots,
            buffer_len: used,
            instructions,
            prefetched,
            block,
            cycles,
        }
    }
}

/// The estimated cycles of one instruction, for choosing the number of threads.
fn cycles(opcode: Opcode) -> usize {
    match opcode {
        Opcode::Unary(_) | Opcode::Binary(_) => functions::cycles(opcode.function()),
        Opcode::Div | Opcode::DivInto => DIVISION,
        Opcode::DivBySqrt => 2 * DIVISION,
        Opcode::MovingAverage => MOVING_AVERAGE_CYCLES,
        Opcode::Load
        | Opcode::Store
        | Opcode::Add
        | Opcode::Mul
        | Opcode::Sub
        | Opcode::SubFrom
        | Opcode::Select => ONE_INSTRUCTION,
    }
}

const MOVING_AVERAGE_CYCLES: usize = 14;

impl Opcode {
    /// The function of an opcode that has no instruction of its own.
    pub(super) fn function(self) -> Function {
        match self {
            Self::Unary(function) => Function::Unary(function),
            Self::Binary(function) => Function::Binary(function),
            _ => unreachable!("this opcode is an instruction of its own"),
        }
    }
}

fn operands(term: &Term) -> &[usize] {
    if let Term::Apply(function, operands) = term {
        &operands[..function.arity()]
    } else {
        &[]
    }
}

impl Compiler<'_> {
    fn compile(&mut self) {
        let Fusion {
            terms,
            outputs,
            inputs,
            ..
        } = self.fusion;
        // The last term that reads each one.
        let mut last_use: Vec<usize> = (0..terms.len()).collect();
        for (index, term) in terms.iter().enumerate() {
            operands(term)
                .iter()
                .for_each(|&operand| last_use[operand] = index);
        }
        let mut postponed = Vec::new();
        for (index, term) in terms.iter().enumerate() {
            match *term {
                Term::Input(input) if inputs[input].spec.shape.size() == 1 => {
                    self.place(index, SlotKind::Scalar(input, inputs[input].spec.dtype));
                }
                Term::Input(input) => {
                    self.place(index, SlotKind::Input(input, View::new(&inputs[input])))
                }
                Term::OpResult => self.place(index, SlotKind::GemmResult),
                Term::Constant(value) => self.place(index, SlotKind::Constant(value as f32)),
                Term::Apply(function, operands) => {
                    self.apply(function, operands);
                    self.accumulator = Some(index);
                }
            }
            for (output, store) in outputs
                .iter()
                .enumerate()
                .filter(|(_, store)| store.term == index)
            {
                self.load(index);
                let target = self.slot(SlotKind::Output(output, store.dtype));
                let is_overwritten = |term: &Term| match *term {
                    Term::Input(input) => store.overwrites == Some(input),
                    _ => false,
                };
                let still_read = terms
                    .iter()
                    .position(is_overwritten)
                    .is_some_and(|old| last_use[old] > index);
                let first = if still_read {
                    self.slot(SlotKind::Temporary)
                } else {
                    target
                };
                postponed.extend(still_read.then_some([first, target]));
                self.emit(Opcode::Store, [first; 2]);
                self.homes[index] = Some(first);
            }
            // A term that only the next instruction reads can stay in the accumulator. `apply`
            // spills it if need be.
            let next = (index + 1..terms.len()).find(|&later| {
                !operands(&terms[later]).is_empty()
                    || outputs.iter().any(|store| store.term == later)
            });
            if last_use[index] > index && next != Some(last_use[index]) {
                self.home(index);
            }
        }
        for [temporary, target] in postponed {
            self.emit(Opcode::Load, [temporary; 2]);
            self.emit(Opcode::Store, [target; 2]);
        }
    }

    fn apply(&mut self, function: Function, [a, b, c]: [usize; 3]) {
        let (opcode, first, others) = match function {
            Function::Unary(function) => return self.load_and(a, Opcode::Unary(function), [0; 2]),
            Function::Binary(Binary::Mul) if a == b => {
                return self.load_and(a, Opcode::Unary(Unary::Square), [0; 2]);
            }
            Function::Binary(function) => {
                let (direct, reversed) = binary_opcodes(function);
                if let Some(reversed) = reversed
                    && self.accumulator == Some(b)
                {
                    (reversed, b, [a; 2])
                } else {
                    (direct, a, [b; 2])
                }
            }
            Function::Select => (Opcode::Select, a, [b, c]),
            Function::Cast(_) | Function::StopGradient => return self.load(a),
        };
        let slots = others.map(|term| self.home(term));
        self.load_and(first, opcode, slots);
    }

    fn load_and(&mut self, term: usize, opcode: Opcode, slots: [u8; 2]) {
        self.load(term);
        self.emit(opcode, slots);
    }

    fn load(&mut self, term: usize) {
        if self.accumulator != Some(term) {
            let slot = self.home(term);
            self.emit(Opcode::Load, [slot; 2]);
            self.accumulator = Some(term);
        }
    }

    /// The slot that holds `term`. One that has none is in the accumulator, and is stored now.
    fn home(&mut self, term: usize) -> u8 {
        self.homes[term].unwrap_or_else(|| {
            debug_assert_eq!(self.accumulator, Some(term));
            let slot = self.slot(SlotKind::Temporary);
            self.emit(Opcode::Store, [slot; 2]);
            *self.homes[term].insert(slot)
        })
    }

    fn place(&mut self, term: usize, kind: SlotKind) {
        self.homes[term] = Some(self.slot(kind));
    }

    fn slot(&mut self, kind: SlotKind) -> u8 {
        self.kinds.push(kind);
        (self.kinds.len() - 1) as u8
    }

    fn emit(&mut self, opcode: Opcode, slots: [u8; 2]) {
        let streams = slots.map(|slot| -i8::from(self.kinds[usize::from(slot)].is_stream()));
        self.instructions.push(Instruction {
            opcode,
            slots,
            streams,
        });
        // Peephole optimisation: two sequences that are common in optimizers become one instruction
        // each, with the same rounding.
        let Some(&[first, second, third]) = self.instructions.last_chunk() else {
            return;
        };
        let (opcode, [a, b]) = match [first.opcode, second.opcode, third.opcode] {
            [Opcode::Sub, Opcode::Mul, Opcode::Add] if first.slots == third.slots => {
                (Opcode::MovingAverage, [first, second])
            }
            [Opcode::Unary(Unary::Sqrt), Opcode::Add, Opcode::DivInto] => {
                (Opcode::DivBySqrt, [second, third])
            }
            _ => return,
        };
        self.instructions.truncate(self.instructions.len() - 3);
        self.emit(opcode, [a.slots[0], b.slots[0]]);
    }
}

/// The opcode for `function(accumulator, slot)`, and the one for `function(slot, accumulator)` if
/// that is common enough to have one.
fn binary_opcodes(function: Binary) -> (Opcode, Option<Opcode>) {
    match function {
        Binary::Add => (Opcode::Add, Some(Opcode::Add)),
        Binary::Mul => (Opcode::Mul, Some(Opcode::Mul)),
        Binary::Sub => (Opcode::Sub, Some(Opcode::SubFrom)),
        Binary::Div => (Opcode::Div, Some(Opcode::DivInto)),
        // The general form serves any function.
        _ => (Opcode::Binary(function), None),
    }
}
