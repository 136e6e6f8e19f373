//! The cross-entropy of a large output layer, such as a language model's, a few rows at a time.
//!
//! The logits of a batch can be larger than the model. So in a plan, the loss goes back to the operands
//! of the matmul that made them, and leaves that matmul unused:
//!
//! ```text
//! for each chunk of rows:   logits = x @ kernel + bias   ->   losses, and their slope in the logits
//! ```
//!
//! Each loss depends on one row of `x`, so its slope in that row can be worked out at once and scaled
//! later. The kernel's gradient needs those scales first, so for it the chunks are computed again.

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};

use crate::{
    backend::Kernel,
    error::Result,
    op::{Backward, Binary, CrossEntropy, Function, MatMul, Nested, Op, Reduction, Subprogram},
    shape::TensorType,
    tensor::{Engine, Tensor, TensorExt, apply, with_slot},
};

/// Fewer rows than this would spend too long on reading the kernel.
const MIN_CHUNK_ROWS: usize = 128;
const CHUNK_LOGITS: usize = 1 << 22;

// The places of the operands. The bias may be left out.
const X: usize = 0;
const KERNEL: usize = 1;
const LABELS: usize = 2;
const BIAS: usize = 3;

/// The loss of each row of `logits`, if they are worth computing in chunks and can be.
pub(crate) fn chunked_cross_entropy(logits: &Tensor, labels: &Tensor) -> Result<Option<Tensor>> {
    let Some((layer, operands)) = OutputLayer::behind(logits, labels) else {
        return Ok(None);
    };
    let engine = logits.engine();
    let [of_x, of_weights] = engine.0.tape.borrow().as_ref().map_or([false; 2], |tape| {
        [
            tape.tracks(&operands[X]),
            operands[KERNEL..].iter().any(|it| tape.tracks(it)),
        ]
    });
    let untaped = || {
        let mut losses = Vec::new();
        let mut slopes = Vec::new();
        layer.for_each_chunk(&operands, &mut |chunk| {
            losses.push(chunk.losses);
            if of_x && !of_weights {
                slopes.push(layer.back_through_kernel(&chunk.slopes, &operands)?);
            }
            Ok(())
        })?;
        let slopes = (!slopes.is_empty())
            .then(|| Tensor::concatenate(&slopes, 0))
            .transpose()?;
        Ok((
            Tensor::concatenate(&losses, 0)?.reshape_to(labels.sizes())?,
            slopes,
        ))
    };
    let outcome: Result<_> = with_slot(&engine.0.tape, None, untaped).0;
    let (losses, slopes_in_x) = outcome?;
    if let Some(tape) = engine.0.tape.borrow_mut().as_mut() {
        let types = Vec::from_iter(operands.iter().map(|it| it.ty().clone()));
        let rule = Rule {
            layer,
            slopes_in_x,
            types: [types, vec![losses.ty().clone()]],
        };
        let op = Subprogram(Rc::new(rule)).into();
        tape.note(
            op,
            &Vec::from_iter(&operands),
            core::slice::from_ref(&losses),
        );
    }
    Ok(Some(losses))
}

#[derive(Clone, Copy)]
struct OutputLayer {
    /// Whether the kernel has a row for each class, as a table of embeddings does.
    is_transposed: bool,
    chunk_rows: usize,
}

struct Chunk {
    rows: core::ops::Range<isize>,
    x: Tensor,
    losses: Tensor,
    /// Of each loss in its row of the logits.
    slopes: Tensor,
}

impl OutputLayer {
    /// The layer that made `logits` in this recording, and the loss's operands.
    fn behind(logits: &Tensor, labels: &Tensor) -> Option<(Self, Vec<Tensor>)> {
        let engine = logits.engine();
        let shape = logits.shape();
        let (&classes, rows) = shape.split_last().filter(|_| logits.sizes().is_fixed())?;
        let chunk_rows = MIN_CHUNK_ROWS.max(CHUNK_LOGITS / classes.max(1));
        if *labels.shape() != *rows || labels.size() <= chunk_rows {
            return None;
        }
        // The rule below serves one tape, and only one that has seen the logits being made.
        if let Some(tape) = &*engine.0.tape.borrow() {
            let mut made = tape.entries.iter().rev().flat_map(|entry| &entry.outputs);
            if tape.outer.is_some() || !made.any(|output| output.id() == logits.id()) {
                return None;
            }
        }

        let recording = engine.0.recording.borrow();
        let recording = recording.as_ref()?;
        let (mut op, mut operands) = recording.maker_of(logits)?;
        let mut bias = None;
        if let (Op::Elementwise(sum), [product, vector]) = (op, &operands[..])
            && sum.function == Function::Binary(Binary::Add)
            && vector.spec()
                == logits
                    .spec()
                    .with_shape(shape.splice(0..rows.len(), &[]).ok()?)
        {
            bias = Some(vector.clone());
            (op, operands) = recording.maker_of(product)?;
        }
        let &Op::MatMul(MatMul {
            transposed: [false, is_transposed],
        }) = op
        else {
            return None;
        };
        let kernel = operands[KERNEL].shape();
        if kernel.rank() != 2 || kernel[usize::from(!is_transposed)] != classes {
            return None;
        }
        operands.push(labels.clone());
        operands.extend(bias);
        Some((
            Self {
                is_transposed,
                chunk_rows,
            },
            operands,
        ))
    }

    fn for_each_chunk(
        self,
        operands: &[Tensor],
        visit: &mut dyn FnMut(Chunk) -> Result<()>,
    ) -> Result<()> {
        let all = operands[X].as_matrix()?;
        let labels = operands[LABELS].flatten()?;
        let count = labels.size();
        for first in (0..count).step_by(self.chunk_rows) {
            let rows = first as isize..count.min(first + self.chunk_rows) as isize;
            let x = all.slice(0, rows.clone())?;
            let mut logits = matmul(&x, &operands[KERNEL], [false, self.is_transposed])?;
            if let Some(bias) = operands.get(BIAS) {
                logits = logits.add(bias)?;
            }
            let inputs = [&logits, &labels.slice(0, rows.clone())?];
            let mut outputs = apply(all.engine(), CrossEntropy { sparse: true }, &inputs)?;
            let slopes = outputs.swap_remove(1);
            let losses = outputs.swap_remove(0);
            visit(Chunk {
                rows,
                x,
                losses,
                slopes,
            })?;
        }
        Ok(())
    }

    fn back_through_kernel(self, of_logits: &Tensor, operands: &[Tensor]) -> Result<Tensor> {
        matmul(of_logits, &operands[KERNEL], [false, !self.is_transposed])
    }
}

fn matmul(a: &Tensor, b: &Tensor, transposed: [bool; 2]) -> Result<Tensor> {
    a.apply_with(MatMul { transposed }, &[b])
}

/// The whole loss as one entry of a tape. It is never part of a program.
struct Rule {
    layer: OutputLayer,
    /// Of each loss in its row of `x`, if no other gradient is wanted.
    slopes_in_x: Option<Tensor>,
    types: [Vec<TensorType>; 2],
}

impl Nested for Rule {
    fn name(&self) -> &'static str {
        "chunked_cross_entropy"
    }

    fn types(&self) -> &[Vec<TensorType>; 2] {
        &self.types
    }

    fn is_differentiable_in(&self, input: usize) -> bool {
        input != LABELS
    }

    fn gradients(&self, at: &Backward) -> Result<Vec<Tensor>> {
        let scales = at.grad()?.reshape([-1, 1])?;
        let x = &at.inputs[X];
        if let Some(slopes) = &self.slopes_in_x {
            return Ok(vec![slopes.mul(scales)?.reshape_to(x.sizes())?]);
        }

        let layer = self.layer;
        let mut of_rows = Vec::new();
        let mut of_kernel: Option<Tensor> = None;
        let mut of_bias: Option<Tensor> = None;
        let add = |total: &mut Option<Tensor>, term: Tensor| {
            *total = Some(
                total
                    .take()
                    .map_or(Ok(term.clone()), |total| term.add(total))?,
            );
            Ok(())
        };
        // What is not wanted is left out of the plan.
        layer.for_each_chunk(at.inputs, &mut |chunk| {
            let of_logits = chunk.slopes.mul(scales.slice(0, chunk.rows)?)?;
            of_rows.push(layer.back_through_kernel(&of_logits, at.inputs)?);
            add(&mut of_bias, of_logits.reduce(Reduction::Sum, [0], false)?)?;
            let [a, b] = if layer.is_transposed {
                [&of_logits, &chunk.x]
            } else {
                [&chunk.x, &of_logits]
            };
            add(&mut of_kernel, matmul(a, b, [true, false])?)
        })?;
        let of_x = Tensor::concatenate(&of_rows, 0)?.reshape_to(x.sizes())?;
        // The labels have no gradient, and only keep their place.
        let all = [
            Some(of_x),
            of_kernel,
            Some(at.inputs[LABELS].clone()),
            of_bias,
        ]
        .into_iter()
        .flatten();
        let wanted = all.zip(at.wanted).filter(|&(_, &is_wanted)| is_wanted);
        Ok(wanted.map(|(gradient, _)| gradient).collect())
    }

    fn kernel(&self, _: &Engine) -> Result<Box<dyn Kernel>> {
        unreachable!("it is only ever on a tape")
    }
}
