//! From a formula's terms to instructions for the accumulator machine.

use alloc::{vec, vec::Vec};

use super::{Code, DEPTH, Instruction, Kind, MAX_SLOTS, Program, STORE, Shortcut, Slot, View};
use crate::{Binary, Unary, backend::{Formula, Term}, cpu::Isa, op::Function};

/// A term needs at most one slot, and an output two.
const _: () = assert!(Formula::MAX_TERMS + 2 * Formula::MAX_OUTPUTS <= MAX_SLOTS);

pub(super) const BEYOND_CACHE: usize = 1 << 19;

/// The most elements that are converted or broadcast at a time.
pub(super) const MAX_BLOCK: usize = 1024;

struct Compiler<'a> {
    formula: &'a Formula,
    kinds: Vec<Kind>,
    instructions: Vec<Instruction>,
    /// The slot that holds each term, if any does.
    homes: Vec<Option<u8>>,
    accumulator: Option<usize>,
}

impl Program {
    pub fn new(isa: Isa, formula: &Formula) -> Self {
        let homes = vec![None; formula.terms.len()];
        let (kinds, instructions) =
            (Vec::with_capacity(homes.len() + 1), Vec::with_capacity(2 * homes.len()));
        let mut compiler = Compiler { formula, kinds, instructions, homes, accumulator: None };
        compiler.compile();
        let Compiler { kinds, instructions, .. } = compiler;

        let strip = DEPTH * isa.lanes();
        let streams = kinds.iter().filter(|kind| kind.is_stream()).count();
        let room = (STORE - (kinds.len() - streams) * strip) / streams;
        let block = (1 << room.ilog2()).min(MAX_BLOCK);
        let is_far = |kind: &Kind| matches!(kind, Kind::Input(_, view) if view.axes.rank == 1 && formula.len >= BEYOND_CACHE);
        let fetched = (0..).zip(&kinds).filter(|(_, kind)| is_far(kind)).map(|(slot, _)| slot).collect();
        let mut used = 0;
        let slots = kinds.into_iter().map(|kind| {
            let offset = used;
            used += if kind.is_stream() { block } else { strip };
            Slot { kind, offset }
        });
        let cycles =
            instructions.iter().map(|instruction| cycles(instruction.code)).sum::<usize>() + 12 * streams;
        let shortcut = Shortcut::find(formula);
        let cycles = shortcut.as_ref().map_or(cycles, Shortcut::cycles);
        Self { len: formula.len, shortcut, slots: slots.collect(), instructions, fetched, block, cycles }
    }
}

fn cycles(code: Code) -> usize {
    match code {
        Code::Unary(Unary::Sin | Unary::Cos) | Code::Binary(Binary::Pow) => 2000,
        Code::Unary(
            Unary::Exp
            | Unary::Log
            | Unary::Erf
            | Unary::Elu
            | Unary::Selu
            | Unary::Sigmoid
            | Unary::Tanh
            | Unary::Softplus,
        ) => 80,
        Code::Unary(Unary::Sqrt) | Code::Div | Code::DivInto => 35,
        Code::OverRoot => 70,
        Code::Blend => 14,
        _ => 6,
    }
}

fn operands(term: &Term) -> &[usize] {
    if let Term::Apply(function, operands) = term { &operands[..function.arity()] } else { &[] }
}

impl Compiler<'_> {
    fn compile(&mut self) {
        let Formula { terms, outputs, inputs, .. } = self.formula;
        // The last term that reads each one.
        let mut last_use: Vec<usize> = (0..terms.len()).collect();
        for (index, term) in terms.iter().enumerate() {
            operands(term).iter().for_each(|&operand| last_use[operand] = index);
        }
        let mut postponed = Vec::new();
        for (index, term) in terms.iter().enumerate() {
            match *term {
                Term::Input(input) if inputs[input].spec.shape.size() == 1 => {
                    self.place(index, Kind::Scalar(input, inputs[input].spec.dtype));
                }
                Term::Input(input) => self.place(index, Kind::Input(input, View::new(&inputs[input]))),
                Term::Product => self.place(index, Kind::Product),
                Term::Constant(value) => self.place(index, Kind::Constant(value as f32)),
                Term::Apply(function, operands) => {
                    self.apply(function, operands);
                    self.accumulator = Some(index);
                }
            }
            for (output, store) in outputs.iter().enumerate().filter(|(_, store)| store.term == index) {
                self.load(index);
                let target = self.slot(Kind::Output(output, store.dtype));
                let is_overwritten =
                    |term: &Term| matches!(*term, Term::Input(input) if store.overwrites == Some(input));
                let still_read =
                    terms.iter().position(is_overwritten).is_some_and(|old| last_use[old] > index);
                let first = if still_read { self.slot(Kind::Temporary) } else { target };
                postponed.extend(still_read.then_some([first, target]));
                self.emit(Code::Store, [first; 2]);
                self.homes[index] = Some(first);
            }
            // A term that only the next one reads can wait in the accumulator, until `apply` needs that.
            let next = (index + 1..terms.len()).find(|&later| {
                !operands(&terms[later]).is_empty() || outputs.iter().any(|store| store.term == later)
            });
            if last_use[index] > index && next != Some(last_use[index]) {
                self.home(index);
            }
        }
        for [temporary, target] in postponed {
            self.emit(Code::Load, [temporary; 2]);
            self.emit(Code::Store, [target; 2]);
        }
    }

    fn apply(&mut self, function: Function, [a, b, c]: [usize; 3]) {
        let (code, first, others) = match function {
            Function::Unary(function) => return self.load_and(a, Code::Unary(function), [0; 2]),
            Function::Binary(Binary::Mul) if a == b => {
                return self.load_and(a, Code::Unary(Unary::Square), [0; 2]);
            }
            Function::Binary(function) => match reversed(function).filter(|_| self.accumulator == Some(b)) {
                Some(code) => (code, b, [a; 2]),
                None => (direct(function), a, [b; 2]),
            },
            Function::Select => (Code::Select, a, [b, c]),
            Function::Cast(_) | Function::StopGradient => return self.load(a),
        };
        let slots = others.map(|term| self.home(term));
        self.load_and(first, code, slots);
    }

    fn load_and(&mut self, term: usize, code: Code, slots: [u8; 2]) {
        self.load(term);
        self.emit(code, slots);
    }

    fn load(&mut self, term: usize) {
        if self.accumulator != Some(term) {
            let slot = self.home(term);
            self.emit(Code::Load, [slot; 2]);
            self.accumulator = Some(term);
        }
    }

    /// The slot that holds `term`. One that has none is in the accumulator, and is stored now.
    fn home(&mut self, term: usize) -> u8 {
        self.homes[term].unwrap_or_else(|| {
            debug_assert_eq!(self.accumulator, Some(term));
            let slot = self.slot(Kind::Temporary);
            self.emit(Code::Store, [slot; 2]);
            *self.homes[term].insert(slot)
        })
    }

    fn place(&mut self, term: usize, kind: Kind) {
        self.homes[term] = Some(self.slot(kind));
    }

    fn slot(&mut self, kind: Kind) -> u8 {
        self.kinds.push(kind);
        (self.kinds.len() - 1) as u8
    }

    fn emit(&mut self, code: Code, slots: [u8; 2]) {
        let streams = slots.map(|slot| -i8::from(self.kinds[usize::from(slot)].is_stream()));
        self.instructions.push(Instruction { code, slots, streams });
        // The optimizers' commonest runs of three are one instruction each, which rounds as they do.
        let Some(&[first, second, third]) = self.instructions.last_chunk() else { return };
        let (code, [a, b]) = match [first.code, second.code, third.code] {
            [Code::Sub, Code::Mul, Code::Add] if first.slots == third.slots => (Code::Blend, [first, second]),
            [Code::Unary(Unary::Sqrt), Code::Add, Code::DivInto] => (Code::OverRoot, [second, third]),
            _ => return,
        };
        self.instructions.truncate(self.instructions.len() - 3);
        self.emit(code, [a.slots[0], b.slots[0]]);
    }
}

/// The instruction for `function(accumulator, slot)`.
fn direct(function: Binary) -> Code {
    match function {
        Binary::Add => Code::Add,
        Binary::Mul => Code::Mul,
        Binary::Sub => Code::Sub,
        Binary::Div => Code::Div,
        other => Code::Binary(other),
    }
}

/// The instruction for `function(slot, accumulator)`, where that is common enough to have one.
fn reversed(function: Binary) -> Option<Code> {
    match function {
        Binary::Add | Binary::Mul => Some(direct(function)),
        Binary::Sub => Some(Code::SubFrom),
        Binary::Div => Some(Code::DivInto),
        _ => None,
    }
}
