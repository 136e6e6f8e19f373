//! Turns work into kernel launches. Nothing here calls the driver.
//!
//! Each module writes the arguments of its kernels in the order that their source declares them.
//! That source is the `.cu` file of the same name, except that `fused` goes with `fusion.cu`, and
//! `matmul` also has `tensor_cores.cu`. `operands` goes with `operands.cuh`.

mod attention;
mod fused;
mod matmul;
mod movement;
mod operands;
mod random;
mod recurrent;
mod reduce;
mod softmax;
mod sort;
mod tiling;
mod window;

use nnscript_engine::backend::{Fusion, OpCall, Work};
use nnscript_engine::op::Op;
use nnscript_engine::{Error, ErrorKind, Result, Shape, Spec};

use self::fused::Program;
use crate::launch::{Arguments, Divisor, Field, Launch, Place, Pointer};
use crate::ptx::Kernel;

/// The threads of nearly every block.
const THREADS: usize = 256;
const WARP: usize = 32;

/// The most elements of a tensor that a kernel with 32-bit indices takes. It leaves room below 2^31
/// for tiles and windows that overhang.
const MAX_ELEMENTS: usize = 2_000_000_000;

/// The properties of the GPU that the choice of launches depends on.
#[derive(Clone, Copy)]
pub struct Card {
    pub multiprocessors: usize,
    /// For bfloat16.
    pub has_tensor_cores: bool,
}

/// The kernels' `FaultKind`.
#[derive(Clone, Copy)]
pub enum FaultKind {
    Index = 1,
    Id,
    Label,
    Rows,
    Sum,
    RunningSum,
    Arithmetic,
}

impl FaultKind {
    pub const ALL: [Self; 7] = [
        Self::Index,
        Self::Id,
        Self::Label,
        Self::Rows,
        Self::Sum,
        Self::RunningSum,
        Self::Arithmetic,
    ];
}

/// The launches that do one piece of work.
pub struct Job {
    card: Card,
    pub launches: Vec<Launch>,
    pub scratch_bytes: usize,
}

impl Job {
    pub fn new(card: Card, work: &Work) -> Result<Self> {
        let mut job = Self {
            card,
            launches: Vec::new(),
            scratch_bytes: 0,
        };
        match work {
            Work::Elementwise(fusion) if fusion.integer => job.integers(fusion),
            Work::Elementwise(fusion) => {
                job.fusion(Program::of_work(fusion, fusion.len, 0), fusion.len)
            }
            Work::Op(call) => job.call(call, None),
            Work::WithEpilogue(call, fusion) => job.call(call, Some(fusion)),
        }?;
        Ok(job)
    }

    fn call(&mut self, call: &OpCall, epilogue: Option<&Fusion>) -> Result<()> {
        let check_size = |what| check_32_bit_size(what, call.inputs.iter().chain(&call.outputs));
        match &call.op {
            Op::MatMul(op) => {
                check_size("a matrix product").and_then(|()| self.matmul(op, call, epilogue))
            }
            Op::Conv(op) => {
                check_size("a convolution").and_then(|()| self.conv(&op.0, call, epilogue))
            }
            Op::ConvInputGradient(op) => check_size("a convolution")
                .and_then(|()| self.conv_input_gradient(&op.window, call, epilogue)),
            Op::ConvKernelGradient(op) => check_size("a convolution")
                .and_then(|()| self.conv_kernel_gradient(&op.0, call, epilogue)),
            Op::Depthwise(op) => {
                check_size("a convolution").and_then(|()| self.depthwise(op, call))
            }
            Op::MaxPool(op) => {
                check_size("pooling").and_then(|()| self.max_pool(&op.0, call, false))
            }
            Op::MaxPoolGradient(op) => {
                check_size("pooling").and_then(|()| self.max_pool(&op.0, call, true))
            }
            Op::Recurrent(op) => {
                check_size("a recurrence").and_then(|()| self.recurrent(op.0, call, false))
            }
            Op::RecurrentGradient(op) => {
                check_size("a recurrence").and_then(|()| self.recurrent(op.0, call, true))
            }
            Op::Attention(op) => check_size("attention").and_then(|()| self.attention(op, call)),
            Op::AttentionGradient(op) => {
                check_size("attention").and_then(|()| self.attention_gradient(&op.0, call))
            }
            Op::Sort(_) => check_size("sorting").and_then(|()| self.sort(call)),
            Op::ScatterAdd(op) => {
                check_size("the gradient of a lookup").and_then(|()| self.scatter_add(op, call))
            }
            Op::Softmax(op) => check_size("a softmax").and_then(|()| self.softmax(op, call)),
            Op::CrossEntropy(op) => {
                check_size("cross-entropy").and_then(|()| self.cross_entropy(op, call))
            }
            Op::Reduce(op) => self.reduce(op, call),
            Op::CumulativeSum(op) => self.running_sum(op, call),
            Op::Take(op) => self.take(op, call),
            Op::PutRows(_) => self.put_rows(call),
            Op::RowsAt(op) => self.rows_at(op, call),
            Op::OneHot(_) => self.one_hot(call),
            Op::Random(op) => self.random(op, call),
            Op::Transpose(op) => self.transpose(op, call),
            Op::Slice(op) => self.slice(op, call),
            Op::Flip(op) => self.flip(op, call),
            Op::Pad(op) => self.pad(op, call),
            Op::Concatenate(op) => self.concatenate(op, call),
            Op::Elementwise(_)
            | Op::Broadcast(_)
            | Op::Fill(_)
            | Op::SizeValue(_)
            | Op::Reshape(_)
            | Op::Subprogram(_)
            | Op::AllReduce(_) => {
                unreachable!("{} has no kernel of its own", call.op.kind())
            }
        }
    }

    /// Room in the scratch for `count` values of `T`.
    fn reserve<T>(&mut self, count: usize) -> Pointer {
        let start = self.scratch_bytes.next_multiple_of(16);
        self.scratch_bytes = start + count * size_of::<T>();
        Place::Scratch.plus(start)
    }

    /// Launches a thread for each of `count` things.
    fn for_each(&mut self, kernel: &str, count: usize, arguments: Arguments) -> Result<()> {
        self.launch(kernel, count.div_ceil(THREADS), THREADS, 0, arguments)
    }

    fn launch(
        &mut self,
        kernel: &str,
        blocks: usize,
        threads: usize,
        shared_bytes: usize,
        arguments: Arguments,
    ) -> Result<()> {
        self.launch_kernel(
            Kernel::Written(kernel.into()),
            blocks,
            threads,
            shared_bytes,
            arguments,
        )
    }

    fn launch_kernel(
        &mut self,
        kernel: Kernel,
        blocks: usize,
        threads: usize,
        shared_bytes: usize,
        arguments: Arguments,
    ) -> Result<()> {
        if i32::try_from(blocks).is_err() {
            let name = kernel.name();
            let message = format!(
                "this is too large for a GPU: {name} would need {blocks} blocks of threads"
            );
            return Err(Error::new(ErrorKind::Shape, message).with_help("do it in parts"));
        }
        if blocks > 0 {
            let [blocks, threads, shared_bytes] =
                [blocks, threads, shared_bytes].map(|size| size as u32);
            self.launches.push(Launch {
                kernel,
                blocks,
                threads,
                shared_bytes,
                arguments,
            });
        }
        Ok(())
    }
}

fn check_32_bit_size<'a>(what: &str, mut specs: impl Iterator<Item = &'a Spec>) -> Result<()> {
    let Some(Spec { shape, .. }) = specs.find(|spec| spec.shape.size() > MAX_ELEMENTS) else {
        return Ok(());
    };
    let message = format!(
        "on a GPU, {what} takes tensors of at most {MAX_ELEMENTS} elements, not the shape {shape}"
    );
    Err(Error::new(ErrorKind::Shape, message).with_help("use a smaller batch, or do it in parts"))
}

/// The size of a group of threads that shares `count` items: a power of two, at most `most`.
fn group_size(count: usize, most: usize) -> usize {
    count.min(most).next_power_of_two()
}

/// The kernels' `Indices`: an input whose values pick among `len` things.
fn indices(call: &OpCall, input: usize, len: usize, kind: FaultKind) -> Arguments {
    fields![
        Place::Input(input),
        Place::Fault,
        len,
        call.inputs[input].dtype,
        kind as u32
    ]
}

/// The kernels' `Broadcast`. Adjacent axes are merged into runs that are alternately kept and
/// repeated. These are the runs' sizes, innermost first and without the outermost.
struct Broadcast {
    axes: Vec<usize>,
    innermost_is_kept: bool,
}

impl Broadcast {
    fn new(shape: &Shape, over: &[usize]) -> Self {
        let strides = shape.strides_over(over);
        let axes: Vec<_> = over
            .iter()
            .zip(strides)
            .rev()
            .filter(|&(&size, _)| size != 1)
            .collect();
        let runs = axes.chunk_by(|a, b| (a.1 == 0) == (b.1 == 0));
        let mut sizes: Vec<usize> = runs
            .map(|run| run.iter().map(|&(size, _)| size).product())
            .collect();
        sizes.pop();
        Self {
            axes: sizes,
            innermost_is_kept: axes.first().is_some_and(|&(_, stride)| stride != 0),
        }
    }

    fn none() -> Self {
        Self::new(&Shape::SCALAR, &[])
    }
}

impl Field for Broadcast {
    fn write(self, to: &mut Arguments) {
        (0..5).for_each(|axis| to.push(Divisor(self.axes.get(axis).copied().unwrap_or(1))));
        to.push(self.axes.len() as u32);
        to.push(self.innermost_is_kept);
    }
}

#[cfg(test)]
mod tests {
    use nnscript_engine::{DType, op};

    use super::*;

    #[test]
    fn work_beyond_32_bit_indices_is_refused_or_uses_a_64_bit_kernel() -> Result<()> {
        let job = |op: Op, inputs: &[Spec]| {
            let types = inputs
                .iter()
                .copied()
                .map(op::TensorType::of_input)
                .collect::<Result<Vec<_>>>()?;
            let outputs = op.outputs(&Vec::from_iter(&types))?;
            let work = Work::single(
                &op,
                inputs,
                &Vec::from_iter(outputs.iter().map(op::TensorType::spec)),
            );
            Job::new(
                Card {
                    multiprocessors: 132,
                    has_tensor_cores: true,
                },
                &work,
            )
        };
        let [column, row] =
            [[50_000, 1], [1, 50_000]].map(|shape| Spec::new(shape, DType::F32).unwrap());
        let error = job(op::MatMul::default().into(), &[column, row])
            .err()
            .unwrap();
        assert!(
            error
                .message()
                .contains("at most 2000000000 elements, not the shape [50000, 50000]"),
            "{error}"
        );

        let long = Spec::new([50_000, 50_000], DType::U8)?;
        assert_eq!(
            job(op::Elementwise::cast(DType::F32).into(), &[long])?.launches[0]
                .kernel
                .name(),
            "fusion_long"
        );
        let error = job(op::Flip(0).into(), &[Spec::new([1 << 40], DType::U8)?])
            .err()
            .unwrap();
        assert!(error.message().contains("too large for a GPU"), "{error}");
        Ok(())
    }
}
