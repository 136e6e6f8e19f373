//! Fused elementwise kernels: compiles a fusion for the interpreter in `fusion.cuh`, which
//! documents the program's encoding.

use nnscript_engine::backend::{Fusion, Store, Term};
use nnscript_engine::op::Function;
use nnscript_engine::op::{Binary, Unary};
use nnscript_engine::{DType, Result};

use super::{Broadcast, Job, MAX_ELEMENTS, THREADS, WARP, group_size};
use crate::launch::{Arguments, Divisor, Place, Pointer, dtype_code};

const COPY: u8 = 0;
const STORE: u8 = 1;
const FIRST_SCALAR: u8 = 64;
const MAX_SCALARS: usize = 48;
const LATEST: u8 = 255;
const CONSTANT: u32 = 255;
const PROGRAM_BYTES: usize = 8 + 400 * 8;

/// A slot holds four floats for each lane.
const SLOT_BYTES: usize = 16;

/// The shared memory that a block may use on every supported GPU.
const SHARED_BYTES: usize = 48 * 1024;

/// Beyond this, each block loops over more elements, which saves installing the program again.
const MAX_BLOCKS_PER_MULTIPROCESSOR: usize = 32;

// The kernels have room for programs of this size. At worst, three terms in four are inputs of
// twelve words.
const _: () = assert!(Fusion::MAX_TERMS <= 40 && Fusion::MAX_OUTPUTS <= 8);

/// The value of `enum Code` in `fusion.cuh` that computes `function`.
///
/// `Unary` and `Binary` are `#[non_exhaustive]`, so outside their crate a match on them must end in
/// a wildcard. The lints make it an error for that wildcard to cover any variant that exists.
#[deny(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]
fn opcode(function: Function) -> u8 {
    let index = match function {
        Function::Unary(function) => function as usize,
        Function::Binary(function) => Unary::ALL.len() + function as usize,
        Function::Select => Unary::ALL.len() + Binary::ALL.len(),
        Function::Cast(_) | Function::StopGradient => {
            unreachable!("{function:?} is never a term of a fusion")
        }
    };
    STORE + 1 + index as u8
}

// Opcodes are positions in a table, so the engine's and the kernels' must have the same rows.
const _: () = {
    let mut rows = include_str!("../../kernels/functions.cuh").as_bytes();
    let mut index = 0;
    while index < Unary::ALL.len() + Binary::ALL.len() {
        let name = match index.checked_sub(Unary::ALL.len()) {
            None => Unary::ALL[index].name(),
            Some(index) => Binary::ALL[index].name(),
        };
        rows = after_next_row(rows, name.as_bytes());
        index += 1;
    }
};

/// What follows the name of the next row in `rows`, which must be `name`.
const fn after_next_row<'a>(mut rows: &'a [u8], name: &[u8]) -> &'a [u8] {
    loop {
        match rows {
            // The end of `INLINED(` or `CALLED(`.
            [b'E', b'D', b'(', row @ ..] => {
                let (own, rest) = row.split_at(name.len());
                let is_same = own.eq_ignore_ascii_case(name) && rest[0] == b',';
                assert!(
                    is_same,
                    "functions.cuh and the engine's table of functions differ"
                );
                return rest;
            }
            [_, rest @ ..] => rows = rest,
            [] => panic!("functions.cuh lacks a function of the engine's table"),
        }
    }
}

/// The epilogue that only stores a GEMM's result, as `dtype`.
pub fn store_only(len: usize, dtype: DType) -> Fusion {
    let outputs = vec![Store {
        term: 0,
        dtype,
        overwrites: None,
    }];
    Fusion {
        len,
        terms: vec![Term::OpResult],
        outputs,
        ..Fusion::default()
    }
}

/// A compiled fusion.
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
        let slot = self
            .0
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(slot + 1), None);
        self.0[slot] = Some(term);
        slot as u8
    }
}

impl Program {
    /// The fusion's first input is the launch's input `first_input`.
    pub fn new(fusion: &Fusion, first_input: usize) -> Self {
        let terms = &fusion.terms;
        let operands = |term: &Term| match *term {
            Term::Apply(function, operands) => operands[..function.arity()].to_vec(),
            _ => Vec::new(),
        };
        let last_use: Vec<_> = (0..terms.len())
            .map(|term| {
                terms
                    .iter()
                    .rposition(|user| operands(user).contains(&term))
            })
            .collect();
        let is_applied = |term: &usize| matches!(terms[*term], Term::Apply(..));

        // The slot or scalar that holds each term. `LATEST` means that it is only ever the previous
        // instruction's result.
        let mut homes = vec![LATEST; terms.len()];
        let mut slots = Slots::default();
        let mut scalars = fields![Place::Halted, u64::from(dtype_code(DType::I32))];
        let mut loaded = Vec::new();
        for (term, home) in homes.iter_mut().enumerate() {
            let next_scalar = FIRST_SCALAR + (scalars.size() / 16) as u8;
            *home = match terms[term] {
                Term::Constant(value) => {
                    scalars.push(fields![value as f32, u64::from(CONSTANT)]);
                    next_scalar
                }
                Term::Input(input) if fusion.inputs[input].spec.shape.size() == 1 => {
                    let dtype = dtype_code(fusion.inputs[input].spec.dtype);
                    scalars.push(fields![Place::Input(first_input + input), u64::from(dtype)]);
                    next_scalar
                }
                Term::Input(input) => {
                    let slot = slots.take(term);
                    loaded.push((
                        Place::Input(first_input + input),
                        &fusion.inputs[input],
                        slot,
                    ));
                    slot
                }
                Term::OpResult | Term::Apply(..) => LATEST,
            };
        }

        loaded.sort_by_key(|(_, load, _)| load.spec.dtype != DType::F32);
        let mut loads = Arguments::default();
        let mut axes = Arguments::default();
        for &(place, load, slot) in &loaded {
            let view = Broadcast::new(&load.spec.shape, &load.over);
            let word = 2 + 2 * loaded.len() + axes.size() / 8;
            let dtype = dtype_code(load.spec.dtype);
            let is_kept = u8::from(view.innermost_is_kept);
            loads.push(fields![
                place,
                dtype,
                slot,
                view.axes.len() as u8,
                is_kept,
                word as u16
            ]);
            view.axes.iter().for_each(|&size| axes.push(Divisor(size)));
        }
        loads.push(axes);

        // Inputs, constants and the GEMM's result come first, while that result is still `LATEST`.
        let (applied, leaves): (Vec<_>, Vec<_>) = (0..terms.len()).partition(is_applied);
        let mut instructions = Arguments::default();
        let mut latest = None;
        for &term in leaves.iter().chain(&applied) {
            let next_applied = applied
                .iter()
                .copied()
                .find(|&next| next > term || !is_applied(&term));
            let mut sources = [LATEST; 3];
            for (source, operand) in sources.iter_mut().zip(operands(&terms[term])) {
                *source = if latest == Some(operand) {
                    LATEST
                } else {
                    homes[operand]
                };
            }
            if is_applied(&term) {
                slots
                    .0
                    .iter_mut()
                    .for_each(|slot| *slot = slot.filter(|&held| last_use[held] > Some(term)));
            }
            let operation = match terms[term] {
                Term::Apply(function, _) => Some(opcode(function)),
                Term::OpResult => Some(COPY),
                Term::Input(_) | Term::Constant(_) => None,
            };
            if let Some(operation) = operation {
                latest = Some(term);
                if last_use[term] > next_applied {
                    homes[term] = slots.take(term);
                }
                if operation != COPY || homes[term] != LATEST {
                    instructions.push(fields![
                        operation,
                        sources[0],
                        sources[1],
                        sources[2],
                        homes[term]
                    ]);
                }
            }
            for (output, store) in fusion
                .outputs
                .iter()
                .enumerate()
                .filter(|(_, store)| store.term == term)
            {
                let source = if latest == Some(term) {
                    LATEST
                } else {
                    homes[term]
                };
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
        let floats = loaded
            .iter()
            .filter(|(_, load, _)| load.spec.dtype == DType::F32)
            .count();
        Self {
            floats,
            inputs: loaded.len(),
            loads,
            instructions,
            scalars,
            slots: slots.0.len(),
        }
    }

    fn copied_words(&self) -> usize {
        2 + (self.loads.size() + self.instructions.size()) / 8
    }

    fn installed_bytes(&self) -> usize {
        4 * MAX_SCALARS + 8 * self.copied_words()
    }

    /// The most threads whose slots fit in shared memory after `taken` bytes. It is always at least
    /// half a warp, and a whole warp except beside the largest tile's results.
    pub fn max_lanes(&self, taken: usize) -> usize {
        let room = SHARED_BYTES - taken - self.installed_bytes();
        1 << (room / (self.slots.max(1) * SLOT_BYTES))
            .min(THREADS)
            .ilog2()
    }

    /// The kernels' `Program`, and the block's shared memory. The slots come after `taken` bytes,
    /// and the program keeps clear of the first `reserved` too.
    pub fn arguments(&self, lanes: usize, taken: usize, reserved: usize) -> (Arguments, usize) {
        let at = reserved.max(taken + self.slots * lanes * SLOT_BYTES);
        let end = self.copied_words();
        let mut program = fields![at as u32, end as u16, (self.scalars.size() / 16) as u16];
        let header = [
            self.floats,
            self.inputs,
            2 + self.loads.size() / 8,
            end,
            lanes,
            taken,
        ];
        header
            .into_iter()
            .for_each(|quarter| program.push(quarter as u16));
        [&self.loads, &self.instructions, &self.scalars]
            .into_iter()
            .for_each(|part| program.push(part.clone()));
        program.unused = PROGRAM_BYTES - program.bytes.len();
        (program, at + self.installed_bytes())
    }

    /// The kernels' `Program` for a launch that has no epilogue.
    pub fn none() -> Arguments {
        Arguments {
            unused: PROGRAM_BYTES,
            ..Arguments::default()
        }
    }
}

impl Job {
    pub(super) fn fusion(&mut self, fusion: &Fusion) -> Result<()> {
        let program = Program::new(fusion, 0);
        let len = fusion.len;
        let lanes = group_size(len / 4, THREADS)
            .max(THREADS / 2)
            .min(program.max_lanes(0));

        let blocks = len
            .div_ceil(4 * lanes)
            .min(MAX_BLOCKS_PER_MULTIPROCESSOR * self.card.multiprocessors);
        let (program, shared_bytes) = program.arguments(lanes, 0, 0);
        let kernel = if len <= MAX_ELEMENTS {
            "fusion"
        } else {
            "fusion_long"
        };
        self.launch(kernel, blocks, lanes, shared_bytes, fields![len, program])
    }

    /// Adds up `count` partial results of `len` floats each, and runs `program` on the sums.
    pub(super) fn sum_parts(
        &mut self,
        parts: Pointer,
        count: usize,
        len: usize,
        program: &Program,
    ) -> Result<()> {
        const POSTED_BYTES: usize = THREADS * SLOT_BYTES;
        // With many parts, several threads share each sum, which leaves fewer to run the program.
        let groups = group_size(count / 4, THREADS / WARP);
        let lanes = (THREADS / groups).min(program.max_lanes(POSTED_BYTES));
        let (program, shared_bytes) = program.arguments(lanes, POSTED_BYTES, 0);
        let arguments = fields![parts, len as u32, count as u32, groups as u32, program];
        self.launch(
            "sum_parts",
            len.div_ceil(4 * lanes),
            THREADS,
            shared_bytes,
            arguments,
        )
    }

    pub(super) fn integers(&mut self, fusion: &Fusion) -> Result<()> {
        let [Store { term, dtype, .. }] = fusion.outputs[..] else {
            unreachable!("integer operations are never fused")
        };
        let (code, operands) = match fusion.terms[term] {
            Term::Apply(function, operands) => {
                (opcode(function), operands[..function.arity()].to_vec())
            }
            _ => (COPY, vec![term]),
        };
        let mut arguments = Arguments::default();
        for operand in 0..3 {
            arguments.push(
                match operands
                    .get(operand)
                    .map_or(Term::Constant(0.0), |&term| fusion.terms[term])
                {
                    Term::Input(input) => {
                        let load = fusion.inputs[input];
                        fields![
                            Place::Input(input),
                            load.spec.dtype,
                            0,
                            Broadcast::new(&load.spec.shape, &load.over)
                        ]
                    }
                    Term::Constant(value) => {
                        fields![Place::Null, CONSTANT, value as i32, Broadcast::none()]
                    }
                    Term::OpResult | Term::Apply(..) => {
                        unreachable!("integer operations are never fused")
                    }
                },
            );
        }
        let can_overflow = matches!(
            fusion.terms[term],
            Term::Apply(
                Function::Unary(Unary::Neg | Unary::Abs | Unary::Square)
                    | Function::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Pow),
                _
            )
        );
        let fault = if can_overflow {
            Place::Fault
        } else {
            Place::Null
        };
        let rest = fields![
            Place::Output(0),
            Place::Halted,
            fault,
            fusion.len,
            u32::from(code),
            dtype
        ];
        self.for_each("integers", fusion.len, fields![arguments, rest])
    }
}
