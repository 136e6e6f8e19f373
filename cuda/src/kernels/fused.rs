//! Fused elementwise kernels: splits a fusion into the structure that its code is generated from, and its arguments.

use nnscript_engine::backend::{Fusion, Store, Term};
use nnscript_engine::op::Function;
use nnscript_engine::op::{Binary, Unary};
use nnscript_engine::{DType, Result};

use super::{Broadcast, Job, MAX_ELEMENTS, THREADS, WARP, group_size};
use crate::launch::{Arguments, Divisor, Place, Pointer, dtype_code};
use crate::ptx::{Input, Kernel, Operation, Structure};

const COPY: u8 = 0;
/// In place of the type of an integer operand.
const CONSTANT: u32 = 255;

// At worst, three terms in four are inputs of eleven words, which a kernel's argument has room for.
const _: () = assert!(Fusion::MAX_TERMS <= 40 && Fusion::MAX_OUTPUTS <= 8);

/// The value of `enum Code` in `fusion.cu` that computes `function`.
fn opcode(function: Function) -> u8 {
    let index = match function {
        Function::Unary(function) => function as usize,
        Function::Binary(function) => Unary::ALL.len() + function as usize,
        Function::Select => Unary::ALL.len() + Binary::ALL.len(),
        Function::Cast(_) | Function::StopGradient => {
            unreachable!("{function:?} is never a term of a fusion")
        }
    };
    COPY + 1 + index as u8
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
            // The end of `ROW(`.
            [b'O', b'W', b'(', row @ ..] => {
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

/// A fusion as a kernel takes it.
pub struct Program {
    pub structure: Structure,
    pub arguments: Arguments,
}

impl Program {
    /// `inputs` and `outputs` give the places of the fusion's own. Its positions come in rows of `columns`.
    pub fn new(
        fusion: &Fusion,
        columns: usize,
        inputs: impl Fn(usize) -> Pointer,
        outputs: impl Fn(usize) -> Pointer,
    ) -> Self {
        let mut by_quads = columns.is_multiple_of(4);
        let mut arguments = fields![fusion.len, Place::Halted];
        let mut terms = Vec::new();
        for &term in &fusion.terms {
            terms.push(match term {
                Term::Input(input) => {
                    let load = &fusion.inputs[input];
                    let view = Broadcast::new(&load.spec.shape, &load.over);
                    by_quads &= view.axes.first().is_none_or(|size| size.is_multiple_of(4));
                    arguments.push(inputs(input));
                    view.axes
                        .iter()
                        .for_each(|&size| arguments.push(Divisor(size)));
                    Operation::Load(Input {
                        dtype: element(load.spec.dtype),
                        axes: view.axes.len(),
                        innermost_is_kept: view.innermost_is_kept,
                    })
                }
                Term::OpResult => Operation::OpResult,
                Term::Constant(value) => {
                    arguments.push(fields![value as f32]);
                    Operation::Constant
                }
                Term::Apply(function, operands) => {
                    Operation::Apply(name(function), operands[..function.arity()].into())
                }
            });
        }
        (0..fusion.outputs.len()).for_each(|output| arguments.push(outputs(output)));
        let structure = Structure {
            by_quads,
            is_long: fusion.len > MAX_ELEMENTS,
            terms,
            outputs: fusion
                .outputs
                .iter()
                .map(|store| (store.term, element(store.dtype)))
                .collect(),
        };
        Self {
            structure,
            arguments,
        }
    }

    /// The fusion of a piece of work, whose inputs follow `skipped` others.
    pub fn of_work(fusion: &Fusion, columns: usize, skipped: usize) -> Self {
        Self::new(
            fusion,
            columns,
            |input| Place::Input(skipped + input).plus(0),
            |output| Place::Output(output).plus(0),
        )
    }

    /// The epilogue that only writes `float32` results at `target`.
    pub fn writing(target: Pointer, columns: usize) -> Self {
        Self::new(&store_only(0, DType::F32), columns, |_| target, |_| target)
    }
}

fn name(function: Function) -> &'static str {
    match function {
        Function::Unary(function) => function.name(),
        Function::Binary(function) => function.name(),
        Function::Select => "select",
        Function::Cast(_) | Function::StopGradient => {
            unreachable!("{function:?} is never a term of a fusion")
        }
    }
}

/// What the kernels call a type, and its size.
fn element(dtype: DType) -> (&'static str, usize) {
    (
        ["BOOL", "U8", "I32", "F16", "BF16", "F32"][usize::from(dtype_code(dtype))],
        dtype.size(),
    )
}

impl Job {
    /// Runs a program of `len` positions on its own.
    pub(super) fn fusion(&mut self, program: Program, len: usize) -> Result<()> {
        let threads = if program.structure.by_quads {
            len / 4
        } else {
            len
        };
        self.launch_kernel(
            Kernel::Fused(program.structure),
            threads.div_ceil(THREADS),
            THREADS,
            0,
            program.arguments,
        )
    }

    /// Launches a hand-written kernel that hands its results to `epilogue`.
    pub(super) fn launch_with(
        &mut self,
        kernel: String,
        blocks: usize,
        shared_bytes: usize,
        arguments: Arguments,
        epilogue: &Program,
    ) -> Result<()> {
        let kernel = Kernel::WithEpilogue(kernel, epilogue.structure.clone());
        self.launch_kernel(
            kernel,
            blocks,
            THREADS,
            shared_bytes,
            fields![arguments, epilogue.arguments.clone()],
        )
    }

    /// Adds up `count` partial results of `len` floats each, and runs `epilogue` on the sums.
    pub(super) fn sum_parts(
        &mut self,
        parts: Pointer,
        count: usize,
        len: usize,
        epilogue: &Program,
    ) -> Result<()> {
        // With many parts, several threads share each sum, which leaves fewer to run the epilogue.
        let groups = group_size(
            count / 4,
            if len < THREADS * self.card.multiprocessors {
                WARP
            } else {
                THREADS / WARP
            },
        );
        let arguments = fields![parts, len as u32, count as u32, groups as u32];
        self.launch_with(
            "sum_parts".into(),
            len.div_ceil(4 * THREADS / groups),
            0,
            arguments,
            epilogue,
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
