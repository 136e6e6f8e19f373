//! What the matmul and convolution sweeps share: their check, and their epilogues.

use alloc::{vec, vec::Vec};

use super::assert_within;
use crate::{
    Engine, Tensor,
    backend::{Fusion, Load, OpCall, Store, Term, Work},
    dtype::DType,
    error::Result,
    op::{Binary, Function, Op, Unary},
    shape::{Shape, Spec},
    testing::*,
};

/// Random weights that reduce each row of a result to one number, as in Freivalds' check.
///
/// A product is linear, so a reference can apply them to an operand first and then has only one
/// column to compute. No weight is near zero, so every element of the result counts.
pub struct Projection(pub Vec<f64>);

impl Projection {
    pub fn new(rng: &mut Rng, len: usize) -> Self {
        Self(
            rng.values(len)
                .into_iter()
                .map(|value| (value + value.signum()) / 2.0)
                .collect(),
        )
    }

    pub fn of_rows(&self, values: &[f64]) -> Vec<f64> {
        values
            .chunks(self.0.len())
            .map(|row| dot(row, &self.0))
            .collect()
    }

    /// Checks a result whose elements are each a sum of `terms` products of numbers between -1 and
    /// 1.
    #[track_caller]
    pub fn check(&self, result: &Tensor, expected: &[f64], terms: usize, what: &str) {
        // Rounding errors add up as a random walk. One wrong term is still far beyond this.
        let bound = 1e-5 * ((terms * self.0.len()) as f64).sqrt();
        assert_within(&self.of_rows(&values(result)), expected, bound, what);
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Mostly `float32`, and otherwise `bfloat16`.
pub fn float_type(rng: &mut Rng) -> DType {
    rng.pick(&[DType::F32, DType::F32, DType::BF16])
}

/// Values between -1 and 1.
pub fn operand(engine: &Engine, rng: &mut Rng, spec: Spec) -> Result<Tensor> {
    rng.tensor(engine, &spec.shape).astype(spec.dtype)
}

/// A call with one `float32` result, which as in a mixed-precision plan may read `bfloat16`.
pub fn call(op: impl Into<Op>, inputs: [Spec; 2]) -> OpCall {
    let op = op.into();
    let types = inputs.map(|input| crate::op::TensorType::fixed(input.with_dtype(DType::F32)));
    let output = op.outputs(&types.each_ref()).unwrap()[0].spec();
    OpCall::new(&op, inputs.into(), vec![output])
}

pub fn run(call: &OpCall, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(inputs[0]
        .engine()
        .run(&Work::Op(call.clone()), inputs, &call.outputs)?
        .remove(0))
}

/// The elementwise operations that are fused onto a matmul or convolution.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    /// `relu(gemm_result + bias)`, which has a fast path unless the rows are short.
    Bias,
    /// The result where another tensor is positive, which has a fast path.
    ReluGradient,
    /// The result plus another tensor, from and to `bfloat16`, which is interpreted.
    Residual,
}

impl Epilogue {
    pub const ALL: [Self; 3] = [Self::Bias, Self::ReluGradient, Self::Residual];

    fn fusion(self, shape: Shape) -> Result<Fusion> {
        let other = match self {
            Self::Bias => Spec::new(&shape[shape.rank() - 1..], DType::F32)?,
            Self::ReluGradient => Spec::new(shape, DType::F32)?,
            Self::Residual => Spec::new(shape, DType::BF16)?,
        };
        let mut fusion = Fusion {
            len: shape.size(),
            ..Fusion::default()
        };
        let gemm_result = fusion.push(Term::OpResult);
        let input = fusion.load(Load::new(other, shape));
        let sum = Term::Apply(Function::Binary(Binary::Add), [gemm_result, input, 0]);
        let term = match self {
            Self::Bias => {
                let sum = fusion.push(sum);
                fusion.push(Term::Apply(Function::Unary(Unary::Relu), [sum, 0, 0]))
            }
            Self::ReluGradient => {
                let zero = fusion.push(Term::Constant(0.0));
                let is_positive = fusion.push(Term::Apply(
                    Function::Binary(Binary::Greater),
                    [input, zero, 0],
                ));
                fusion.push(Term::Apply(
                    Function::Select,
                    [is_positive, gemm_result, zero],
                ))
            }
            Self::Residual => fusion.push(sum),
        };
        fusion.outputs.push(Store {
            term,
            dtype: other.dtype,
            overwrites: None,
        });
        Ok(fusion)
    }

    fn reference(self, gemm_result: f32, other: f32) -> f64 {
        match self {
            Self::Bias => f64::from((gemm_result + other).max(0.0)),
            Self::ReluGradient => f64::from(if other > 0.0 { gemm_result } else { 0.0 }),
            Self::Residual => half::bf16::from_f32(gemm_result + other).to_f64(),
        }
    }

    /// Runs `call` fused with this, which must give exactly this function of the unfused
    /// `gemm_result`.
    pub fn check(
        self,
        rng: &mut Rng,
        call: &OpCall,
        inputs: [&Tensor; 2],
        gemm_result: &Tensor,
    ) -> Result<Tensor> {
        let engine = gemm_result.engine();
        let fusion = self.fusion(gemm_result.shape())?;
        let other = operand(engine, rng, fusion.inputs[0].spec)?;
        let output = gemm_result.spec().with_dtype(fusion.outputs[0].dtype);
        let work = Work::WithEpilogue(call.clone(), fusion);
        let fused = engine
            .run(&work, &[inputs[0], inputs[1], &other], &[output])?
            .remove(0);

        let others = values(&other);
        let pairs = values(gemm_result).into_iter().zip(others.iter().cycle());
        let expected: Vec<f64> = pairs
            .map(|(gemm_result, &other)| self.reference(gemm_result as f32, other as f32))
            .collect();
        assert_within(&values(&fused), &expected, 0.0, "the epilogue");
        Ok(fused)
    }
}
