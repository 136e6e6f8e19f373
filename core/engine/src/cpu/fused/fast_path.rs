//! Hand-written loops for the fusions that nearly every training step has. They give the same bits
//! as the interpreter.

use crate::{
    backend::{Fusion, Term},
    cpu::{Operands, simd::Vector},
    dtype::DType,
    op::{Binary, Function, Unary},
};

/// A shorter bias would leave most of each vector unused.
pub(crate) const MIN_BIAS_LEN: usize = 4;

/// A recognised fusion. Its fields `input`, `inputs` and `outputs` index the fusion's own.
pub(crate) enum FastPath {
    /// `gemm_result + bias`, optionally followed by a ReLU.
    Bias {
        input: usize,
        len: usize,
        has_relu: bool,
    },
    /// `if input > 0 { gemm_result } else { 0 }`
    ReluGradient {
        input: usize,
    },
    Adam(AdamUpdate),
}

pub(crate) struct AdamUpdate {
    /// The input that holds the gradient, or `None` if it is the GEMM's result.
    pub(super) gradient: Option<usize>,
    /// Of the momentum, the velocity and the weight.
    inputs: [usize; 3],
    outputs: [usize; 3],
    /// `1 - beta_1` and `1 - beta_2`.
    smoothing: [f32; 2],
    epsilon: f32,
    /// The scalar inputs that hold the learning rate and the weight decay.
    rate: usize,
    decay: Option<usize>,
}

/// Pattern matching on a fusion's terms.
#[derive(Clone, Copy)]
struct Terms<'a>(&'a Fusion);

impl Terms<'_> {
    fn applies<const N: usize>(self, term: usize, wanted: Function) -> Option<[usize; N]> {
        let Term::Apply(function, operands) = self.0.terms[term] else {
            return None;
        };
        operands
            .first_chunk()
            .copied()
            .filter(|_| function == wanted)
    }

    fn binary(self, term: usize, function: Binary) -> Option<[usize; 2]> {
        self.applies(term, Function::Binary(function))
    }

    fn unary(self, term: usize, function: Unary) -> Option<usize> {
        self.applies(term, Function::Unary(function))
            .map(|[operand]| operand)
    }

    fn constant(self, term: usize) -> Option<f32> {
        if let Term::Constant(value) = self.0.terms[term] {
            Some(value as f32)
        } else {
            None
        }
    }

    fn is_zero(self, term: usize) -> bool {
        self.constant(term).map(f32::to_bits) == Some(0)
    }

    fn is_gemm_result(self, term: usize) -> bool {
        matches!(self.0.terms[term], Term::OpResult)
    }

    /// A `float32` input of `len` elements.
    fn input(self, term: usize, len: usize) -> Option<usize> {
        let Term::Input(input) = self.0.terms[term] else {
            return None;
        };
        let spec = self.0.inputs[input].spec;
        (spec.dtype == DType::F32 && spec.shape.size() == len).then_some(input)
    }

    fn stream(self, term: usize) -> Option<usize> {
        self.input(term, self.0.len)
    }

    fn output(self, term: usize) -> Option<usize> {
        self.0.outputs.iter().position(|store| store.term == term)
    }

    /// For `(new - old) * share + old`: the term of `new`, the input of `old`, and the share.
    fn average(self, term: usize) -> Option<(usize, usize, f32)> {
        let [step, old] = self.binary(term, Binary::Add)?;
        let [gap, share] = self.binary(step, Binary::Mul)?;
        let [new, _] = self.binary(gap, Binary::Sub).filter(|gap| gap[1] == old)?;
        Some((new, self.stream(old)?, self.constant(share)?))
    }

    fn bias(self, result: usize) -> Option<FastPath> {
        let rectified = self.unary(result, Unary::Relu);
        let [gemm_result, row] = self.binary(rectified.unwrap_or(result), Binary::Add)?;
        let Term::Input(input) = self.0.terms[row] else {
            return None;
        };
        let load = &self.0.inputs[input];
        let len = *load
            .over
            .last()
            .filter(|&&len| load.spec.shape.last() == Some(&len))?;
        let input = self
            .input(row, len)
            .filter(|_| self.is_gemm_result(gemm_result) && len >= MIN_BIAS_LEN)?;
        Some(FastPath::Bias {
            input,
            len,
            has_relu: rectified.is_some(),
        })
    }

    fn relu_gradient(self, result: usize) -> Option<FastPath> {
        let [is_positive, gemm_result, otherwise] = self.applies(result, Function::Select)?;
        let [level, floor] = self.binary(is_positive, Binary::Greater)?;
        let matches =
            self.is_gemm_result(gemm_result) && self.is_zero(otherwise) && self.is_zero(floor);
        self.stream(level)
            .filter(|_| matches)
            .map(|input| FastPath::ReluGradient { input })
    }

    fn adam(self, result: usize) -> Option<FastPath> {
        let [before, change] = self.binary(result, Binary::Sub)?;
        let [scaled, divisor] = self.binary(change, Binary::Div)?;
        let [momentum, rate] = self.binary(scaled, Binary::Mul)?;
        let [root, epsilon] = self.binary(divisor, Binary::Add)?;
        let velocity = self.unary(root, Unary::Sqrt)?;
        let (gradient, old_momentum, first_share) = self.average(momentum)?;
        let (squared, old_velocity, second_share) = self.average(velocity)?;
        self.unary(squared, Unary::Square)
            .filter(|&term| term == gradient)?;
        let (weight, decay) = match self.binary(before, Binary::Sub) {
            Some([weight, lost]) => {
                let [_, share] = self
                    .binary(lost, Binary::Mul)
                    .filter(|lost| lost[0] == weight)?;
                (weight, Some(self.input(share, 1)?))
            }
            None => (before, None),
        };
        Some(FastPath::Adam(AdamUpdate {
            gradient: if self.is_gemm_result(gradient) {
                None
            } else {
                Some(self.stream(gradient)?)
            },
            inputs: [old_momentum, old_velocity, self.stream(weight)?],
            outputs: [
                self.output(momentum)?,
                self.output(velocity)?,
                self.output(result)?,
            ],
            smoothing: [first_share, second_share],
            epsilon: self.constant(epsilon)?,
            rate: self.input(rate, 1)?,
            decay,
        }))
    }
}

/// Runs `$body` for each vector of `$len` floats, the last of which may have fewer `$lanes`.
macro_rules! each_vector {
    ($V:ident, $len:expr, |$place:ident, $lanes:ident| $body:block) => {{
        let whole = $len - $len % $V::LANES;
        for $place in (0..whole).step_by($V::LANES) {
            let $lanes = $V::LANES;
            $body
        }
        if whole < $len {
            let $place = whole;
            let $lanes = $len - whole;
            $body
        }
    }};
}

impl FastPath {
    pub fn find(fusion: &Fusion) -> Option<Self> {
        let terms = Terms(fusion);
        match &fusion.outputs[..] {
            outputs if outputs.iter().any(|store| store.dtype != DType::F32) => None,
            [only] => terms
                .bias(only.term)
                .or_else(|| terms.relu_gradient(only.term)),
            outputs @ [_, _, _] => outputs.iter().find_map(|store| terms.adam(store.term)),
            _ => None,
        }
    }

    /// Whether no other kernel reads this output, so that it stays with the core that writes it.
    pub fn is_private(&self, output: usize) -> bool {
        matches!(self, Self::Adam(adam) if adam.outputs[..2].contains(&output))
    }

    /// The estimated cycles for `ESTIMATE_LEN` elements.
    pub fn cycles(&self) -> usize {
        if let Self::Adam(_) = self { 90 } else { 20 }
    }

    /// # Safety
    /// As for [`Interpreter::run`](super::Interpreter::run), and `operands` must be valid for the
    /// fusion.
    #[inline(always)]
    pub(super) unsafe fn run<V: Vector>(
        &self,
        operands: Operands,
        start: usize,
        len: usize,
        gemm_result: *const f32,
    ) {
        let zero = V::splat(0.0);
        // SAFETY: every access is clipped to the positions that the caller guarantees, or to the
        // bias's row. `find` checked that all operands are `float32` of those lengths.
        unsafe {
            let to = operands.output::<f32>(0).add(start);
            match *self {
                Self::Bias {
                    input,
                    len: row_len,
                    has_relu,
                } => {
                    let mut done = 0;
                    let mut column = start % row_len;
                    while done < len {
                        let count = (row_len - column).min(len - done);
                        let bias = operands.input::<f32>(input).add(column);
                        let gemm_result = gemm_result.add(done);
                        let to = to.add(done);
                        each_vector!(V, count, |place, lanes| {
                            let sum = V::load_some(gemm_result.add(place), lanes)
                                + V::load_some(bias.add(place), lanes);
                            if has_relu { sum.at_least(zero) } else { sum }
                                .store_some(to.add(place), lanes);
                        });
                        done += count;
                        column = 0;
                    }
                }
                Self::ReluGradient { input } => {
                    let levels = operands.input::<f32>(input).add(start);
                    each_vector!(V, len, |place, lanes| {
                        let is_positive = zero.less(V::load_some(levels.add(place), lanes));
                        is_positive
                            .and(V::load_some(gemm_result.add(place), lanes))
                            .store_some(to.add(place), lanes);
                    });
                }
                Self::Adam(ref adam) => adam.run::<V>(operands, start, len, gemm_result),
            }
        }
    }
}

impl AdamUpdate {
    /// # Safety
    /// `operands` must be valid for the update.
    #[inline(always)]
    pub(super) unsafe fn bind(&self, operands: Operands) -> BoundAdam {
        // SAFETY: `find` checked that these are `float32` scalars.
        let scalar = |input| unsafe { *operands.input::<f32>(input) };
        BoundAdam {
            from: self.inputs.map(|input| operands.input(input)),
            to: self.outputs.map(|output| operands.output(output)),
            smoothing: self.smoothing,
            epsilon: self.epsilon,
            rate: scalar(self.rate),
            decay: self.decay.map(scalar),
        }
    }

    /// # Safety
    /// `operands` must be valid for the update, the positions must exist, and no other thread may
    /// use them. Unless the gradient is an input, `gemm_result` must hold it for those positions.
    #[inline(always)]
    unsafe fn run<V: Vector>(
        &self,
        operands: Operands,
        start: usize,
        len: usize,
        gemm_result: *const f32,
    ) {
        // SAFETY: every access is clipped to the positions that the caller guarantees.
        unsafe {
            let gradients = self
                .gradient
                .map_or(gemm_result, |input| operands.input::<f32>(input).add(start));
            let adam = self.bind(operands);
            each_vector!(V, len, |place, lanes| {
                adam.update(
                    start + place,
                    V::load_some(gradients.add(place), lanes),
                    lanes,
                );
            });
        }
    }
}

/// An [`AdamUpdate`] with the operands of one run.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct BoundAdam {
    from: [*const f32; 3],
    to: [*mut f32; 3],
    smoothing: [f32; 2],
    epsilon: f32,
    rate: f32,
    decay: Option<f32>,
}

impl BoundAdam {
    /// Where the updated weights go.
    pub fn new_weights(&self) -> *mut f32 {
        self.to[2]
    }

    /// Updates the weights from `position` on by the first `lanes` of `gradient`.
    ///
    /// # Safety
    /// Those positions must exist, and no other thread may use them.
    #[inline(always)]
    pub unsafe fn update<V: Vector>(&self, position: usize, gradient: V, lanes: usize) {
        // SAFETY: outputs may overwrite inputs, but each vector is read in full before it is written.
        unsafe {
            let momentum = V::load_some(self.from[0].add(position), lanes);
            let velocity = V::load_some(self.from[1].add(position), lanes);
            let mut weight = V::load_some(self.from[2].add(position), lanes);
            let momentum = (gradient - momentum) * V::splat(self.smoothing[0]) + momentum;
            let velocity =
                (gradient * gradient - velocity) * V::splat(self.smoothing[1]) + velocity;
            if let Some(share) = self.decay {
                weight = weight - weight * V::splat(share);
            }
            momentum.store_some(self.to[0].add(position), lanes);
            velocity.store_some(self.to[1].add(position), lanes);
            let change =
                momentum * V::splat(self.rate) / (velocity.sqrt() + V::splat(self.epsilon));
            (weight - change).store_some(self.to[2].add(position), lanes);
        }
    }
}
