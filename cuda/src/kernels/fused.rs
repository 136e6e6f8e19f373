//! Compiling a formula for the machine in `formula.cuh`, which describes a program's words.

use nnscript_core::unstable::device::{Formula, Store, Term, op::Function};
use nnscript_core::unstable::{Binary, Unary};
use nnscript_core::{DType, Result};

use super::{Broadcast, Job, MOST_ELEMENTS, THREADS, WARP, team};
use crate::launch::{Arguments, Divisor, Place, Pointer, dtype_code};

const COPY: u8 = 0;
const STORE: u8 = 1;
const FIRST_SCALAR: u8 = 64;
const MOST_SCALARS: usize = 48;
const LATEST: u8 = 255;
const CONSTANT: u32 = 255;
const PROGRAM_BYTES: usize = 8 + 400 * 8;

/// A slot holds four floats for each lane.
const SLOT_BYTES: usize = 16;

/// What a block may have on every card.
const SHARED_BYTES: usize = 48 * 1024;

// The kernels have room for programs of this size. At worst, three terms in four are inputs of twelve words.
const _: () = assert!(Formula::MAX_TERMS <= 40 && Formula::MAX_OUTPUTS <= 8);

/// The kernels' `Code`.
fn code(function: Function) -> u8 {
    use {Binary::*, Unary::*};
    const UNARY: [Unary; 18] = [
        Neg, Abs, Sign, Square, Sqrt, Exp, Log, Sin, Cos, Erf, Floor, Round, Relu, Elu, Selu, Sigmoid, Tanh,
        Softplus,
    ];
    const BINARY: [Binary; 13] =
        [Add, Sub, Mul, Div, Pow, Maximum, Minimum, Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual];
    let mut all =
        UNARY.map(Function::Unary).into_iter().chain(BINARY.map(Function::Binary)).chain([Function::Select]);
    let index = all.position(|known| known == function).expect("every function in a formula has a code");
    STORE + 1 + index as u8
}

/// The formula that just stores a product.
pub fn storing(len: usize, dtype: DType) -> Formula {
    let outputs = vec![Store { term: 0, dtype, overwrites: None }];
    Formula { len, terms: vec![Term::Product], outputs, ..Formula::default() }
}

/// A compiled formula.
pub struct Program {
    floats: usize,
    inputs: usize,
    /// The words of the inputs and their axes, of the instructions, and of the scalars.
    loads: Arguments,
    instructions: Arguments,
    scalars: Arguments,
    slots: usize,
}

/// Which term each slot holds.
#[derive(Default)]
struct Slots(Vec<Option<usize>>);

impl Slots {
    fn take(&mut self, term: usize) -> u8 {
        let slot = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(slot + 1), None);
        self.0[slot] = Some(term);
        slot as u8
    }
}

impl Program {
    /// The formula's first input is the launch's input `first_input`.
    pub fn new(formula: &Formula, first_input: usize) -> Self {
        let terms = &formula.terms;
        let operands = |term: &Term| match *term {
            Term::Apply(function, operands) => operands[..function.arity()].to_vec(),
            _ => Vec::new(),
        };
        let last_use: Vec<_> = (0..terms.len())
            .map(|term| terms.iter().rposition(|user| operands(user).contains(&term)))
            .collect();
        let is_applied = |term: &usize| matches!(terms[*term], Term::Apply(..));

        // Where each term is kept, if anywhere but as the latest result.
        let (mut homes, mut slots) = (vec![LATEST; terms.len()], Slots::default());
        let (mut scalars, mut loaded) =
            (fields![Place::Halted, u64::from(dtype_code(DType::I32))], Vec::new());
        for (term, home) in homes.iter_mut().enumerate() {
            let next_scalar = FIRST_SCALAR + (scalars.size() / 16) as u8;
            *home = match terms[term] {
                Term::Constant(value) => {
                    scalars.push(fields![value as f32, u64::from(CONSTANT)]);
                    next_scalar
                }
                Term::Input(input) if formula.inputs[input].spec.shape.size() == 1 => {
                    let dtype = dtype_code(formula.inputs[input].spec.dtype);
                    scalars.push(fields![Place::Input(first_input + input), u64::from(dtype)]);
                    next_scalar
                }
                Term::Input(input) => {
                    let slot = slots.take(term);
                    loaded.push((Place::Input(first_input + input), &formula.inputs[input], slot));
                    slot
                }
                Term::Product | Term::Apply(..) => LATEST,
            };
        }

        loaded.sort_by_key(|(_, load, _)| load.spec.dtype != DType::F32);
        let (mut loads, mut axes) = (Arguments::default(), Arguments::default());
        for &(place, load, slot) in &loaded {
            let (view, word) =
                (Broadcast::new(&load.spec.shape, &load.over), 2 + 2 * loaded.len() + axes.size() / 8);
            let (dtype, is_kept) = (dtype_code(load.spec.dtype), u8::from(view.innermost_is_kept));
            loads.push(fields![place, dtype, slot, view.axes.len() as u8, is_kept, word as u16]);
            view.axes.iter().for_each(|&size| axes.push(Divisor(size)));
        }
        loads.push(axes);

        // What needs no arithmetic comes first, while the product is still the latest result.
        let (applied, given): (Vec<_>, Vec<_>) = (0..terms.len()).partition(is_applied);
        let (mut instructions, mut latest) = (Arguments::default(), None);
        for &term in given.iter().chain(&applied) {
            let next_applied = applied.iter().copied().find(|&next| next > term || !is_applied(&term));
            let mut sources = [LATEST; 3];
            for (source, operand) in sources.iter_mut().zip(operands(&terms[term])) {
                *source = if latest == Some(operand) { LATEST } else { homes[operand] };
            }
            if is_applied(&term) {
                slots.0.iter_mut().for_each(|slot| *slot = slot.filter(|&held| last_use[held] > Some(term)));
            }
            let operation = match terms[term] {
                Term::Apply(function, _) => Some(code(function)),
                Term::Product => Some(COPY),
                Term::Input(_) | Term::Constant(_) => None,
            };
            if let Some(operation) = operation {
                latest = Some(term);
                if last_use[term] > next_applied {
                    homes[term] = slots.take(term);
                }
                if operation != COPY || homes[term] != LATEST {
                    instructions.push(fields![operation, sources[0], sources[1], sources[2], homes[term]]);
                }
            }
            for (output, store) in formula.outputs.iter().enumerate().filter(|(_, store)| store.term == term)
            {
                let source = if latest == Some(term) { LATEST } else { homes[term] };
                instructions.push(fields![
                    STORE,
                    source,
                    LATEST,
                    LATEST,
                    dtype_code(store.dtype),
                    Place::Output(output)
                ]);
            }
        }
        let floats = loaded.iter().filter(|(_, load, _)| load.spec.dtype == DType::F32).count();
        Self { floats, inputs: loaded.len(), loads, instructions, scalars, slots: slots.0.len() }
    }

    fn copied_words(&self) -> usize {
        2 + (self.loads.size() + self.instructions.size()) / 8
    }

    fn installed_bytes(&self) -> usize {
        4 * MOST_SCALARS + 8 * self.copied_words()
    }

    /// The most threads that can have slots in the shared memory after `taken` bytes. Half a warp always
    /// can, and a whole one except beside the largest tile's results.
    pub fn most_lanes(&self, taken: usize) -> usize {
        let room = SHARED_BYTES - taken - self.installed_bytes();
        1 << (room / (self.slots.max(1) * SLOT_BYTES)).min(THREADS).ilog2()
    }

    /// The kernels' `Program`, and the block's shared memory. The slots come after `taken` bytes, and
    /// the program keeps clear of the first `reserved` too.
    pub fn arguments(&self, lanes: usize, taken: usize, reserved: usize) -> (Arguments, usize) {
        let (at, end) = (reserved.max(taken + self.slots * lanes * SLOT_BYTES), self.copied_words());
        let mut program = fields![at as u32, end as u16, (self.scalars.size() / 16) as u16];
        let header = [self.floats, self.inputs, 2 + self.loads.size() / 8, end, lanes, taken];
        header.into_iter().for_each(|quarter| program.push(quarter as u16));
        [&self.loads, &self.instructions, &self.scalars]
            .into_iter()
            .for_each(|part| program.push(part.clone()));
        program.unused = PROGRAM_BYTES - program.bytes.len();
        (program, at + self.installed_bytes())
    }

    /// The kernels' `Program`, with nothing to install.
    pub fn absent() -> Arguments {
        Arguments { unused: PROGRAM_BYTES, ..Arguments::default() }
    }
}

impl Job {
    pub(super) fn formula(&mut self, formula: &Formula) -> Result<()> {
        let (program, len) = (Program::new(formula, 0), formula.len);
        let lanes = team(len / 4, THREADS).max(THREADS / 2).min(program.most_lanes(0));
        // Past a few blocks for each processor, a block goes round again rather than install anew.
        let blocks = len.div_ceil(4 * lanes).min(32 * self.card.processors);
        let (program, shared_bytes) = program.arguments(lanes, 0, 0);
        let kernel = if len <= MOST_ELEMENTS { "formula" } else { "formula_long" };
        self.launch(kernel, blocks, lanes, shared_bytes, fields![len, program])
    }

    /// Hands `program` the sums of `count` parts of `len` floats.
    pub(super) fn sum_parts(
        &mut self,
        parts: Pointer,
        count: usize,
        len: usize,
        program: &Program,
    ) -> Result<()> {
        const POSTED_BYTES: usize = THREADS * SLOT_BYTES;
        // Threads share the parts of a sum when those are many, and then fewer are left to run the program.
        let groups = team(count / 4, THREADS / WARP);
        let lanes = (THREADS / groups).min(program.most_lanes(POSTED_BYTES));
        let (program, shared_bytes) = program.arguments(lanes, POSTED_BYTES, 0);
        let arguments = fields![parts, len as u32, count as u32, groups as u32, program];
        self.launch("sum_parts", len.div_ceil(4 * lanes), THREADS, shared_bytes, arguments)
    }

    pub(super) fn integers(&mut self, formula: &Formula) -> Result<()> {
        let [Store { term, dtype, .. }] = formula.outputs[..] else {
            unreachable!("integer operations are never fused")
        };
        let (code, operands) = match formula.terms[term] {
            Term::Apply(function, operands) => (code(function), operands[..function.arity()].to_vec()),
            _ => (COPY, vec![term]),
        };
        let mut arguments = Arguments::default();
        for operand in 0..3 {
            arguments.push(
                match operands.get(operand).map_or(Term::Constant(0.0), |&term| formula.terms[term]) {
                    Term::Input(input) => {
                        let load = formula.inputs[input];
                        fields![
                            Place::Input(input),
                            load.spec.dtype,
                            0,
                            Broadcast::new(&load.spec.shape, &load.over)
                        ]
                    }
                    Term::Constant(value) => fields![Place::Null, CONSTANT, value as i32, Broadcast::none()],
                    Term::Product | Term::Apply(..) => unreachable!("integer operations are never fused"),
                },
            );
        }
        let can_overflow = matches!(
            formula.terms[term],
            Term::Apply(
                Function::Unary(Unary::Neg | Unary::Abs | Unary::Square)
                    | Function::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Pow),
                _
            )
        );
        let fault = if can_overflow { Place::Fault } else { Place::Null };
        let rest = fields![Place::Output(0), Place::Halted, fault, formula.len, u32::from(code), dtype];
        self.for_each("integers", formula.len, fields![arguments, rest])
    }
}
