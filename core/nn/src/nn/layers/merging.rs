//! Layers that make one tensor of several.

use super::kit::*;
use crate::op::{Binary, MatMul, binary};

/// A step counts if it does in any input. An input with no mask has no padding, so then nothing is
/// masked.
fn joint_mask(inputs: &[Tensor]) -> Result<Option<Tensor>> {
    let masks: Option<Vec<_>> = inputs
        .iter()
        .map(|input| input.mask().cloned().map(Ok))
        .collect();
    masks
        .and_then(|masks| masks.into_iter().reduce(|a, b| a?.maximum(b?)))
        .transpose()
}

/// As in Keras, an input with fewer axes than the others gets new ones after the batch.
fn lined_up(x: &Tensor, inputs: &[Tensor]) -> Result<Tensor> {
    let rank = inputs.iter().map(Tensor::rank).max().unwrap_or(0);
    (x.rank()..rank).try_fold(x.clone(), |x, _| x.expand_dims(1))
}

fn fold(inputs: &[Tensor], function: Binary) -> Result<Tensor> {
    inputs[1..]
        .iter()
        .try_fold(lined_up(&inputs[0], inputs)?, |total, x| {
            binary(total.engine(), function, &total, lined_up(x, inputs)?)
        })
}

/// A sum in half precision could overflow where the mean does not.
fn average(inputs: &[Tensor]) -> Result<Tensor> {
    let dtype = inputs
        .iter()
        .fold(DType::Bool, |dtype, x| dtype.promote(x.dtype()));
    let total = fold(&inputs.iter().map(Tensor::upcast).try_vec()?, Binary::Add)?;
    total.div(inputs.len() as f64)?.astype(dtype.or_float())
}

/// Padding counts as one, and a step that is padding in every input gives zeros.
fn product(inputs: &[Tensor]) -> Result<Tensor> {
    let filled = |x: &Tensor, mask: Option<&Tensor>, filler| match mask {
        Some(mask) => mask.lined_up_with(x)?.select(x, filler),
        None => Ok(x.clone()),
    };
    let factors = inputs.iter().map(|x| filled(x, x.mask(), 1)).try_vec()?;
    filled(
        &fold(&factors, Binary::Mul)?,
        joint_mask(inputs)?.as_ref(),
        0,
    )
}

/// Padding takes no part: the first input that has a real step there stands in for it.
fn extreme(inputs: &[Tensor], function: Binary) -> Result<Tensor> {
    let or_else = |x: &Tensor, other: &Tensor| match x.mask() {
        Some(mask) => {
            lined_up(&mask.lined_up_with(x)?, inputs)?.select(lined_up(x, inputs)?, other)
        }
        None => lined_up(x, inputs),
    };
    let real = inputs
        .iter()
        .rev()
        .try_fold(lined_up(&inputs[0], inputs)?, |later, x| or_else(x, &later))?;
    fold(
        &inputs.iter().map(|x| or_else(x, &real)).try_vec()?,
        function,
    )
}

macro_rules! merge {
    ($doc:literal $type:ident $counts:expr, |$inputs:ident| $merge:expr) => {
        class! {
            #[doc = $doc]
            pub $type: Layer () {}
            positional: 0, unimplemented: []
        }

        impl Definition for $type {
            fn build(&self, _: &mut Builder) -> Result<Forward> {
                Ok(Box::new(|call| {
                    let $inputs = call.inputs;
                    Ok(vec![$merge?.with_mask(joint_mask($inputs)?.as_ref())])
                }))
            }
        }

        impl Stock for $type {
            fn takes(&self) -> Takes {
                Takes::Inputs($counts)
            }

            fn consumes_mask(&self) -> bool {
                true
            }
        }
    };
}

merge!(" The sum of its inputs." Add 2..=usize::MAX, |x| fold(x, Binary::Add));
merge!(" The first input less the second." Subtract 2..=2, |x| fold(x, Binary::Sub));
merge!(" The product of its inputs." Multiply 2..=usize::MAX, |x| product(x));
merge!(" The mean of its inputs." Average 2..=usize::MAX, |x| average(x));
merge!(
    " The largest of its inputs at each position."
    Maximum 2..=usize::MAX, |x| extreme(x, Binary::Maximum)
);
merge!(
    " The smallest of its inputs at each position."
    Minimum 2..=usize::MAX, |x| extreme(x, Binary::Minimum)
);

class! {
    /// Joins its inputs along an axis.
    pub Concatenate: Layer () {
        /// That axis.
        axis: isize = -1,
    }
    positional: 1, unimplemented: []
}

impl Definition for Concatenate {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let axis = self.axis;
        Ok(Box::new(move |call| {
            let inputs = call.inputs;
            let joined = Tensor::concatenate(inputs, axis)?;
            let mask_rank = inputs.iter().find_map(Tensor::mask).map_or(0, Tensor::rank);
            let mask_of = |x: &Tensor| match x.mask() {
                Some(mask) => Ok(mask.clone()),
                None => x
                    .engine()
                    .ones(Sizes::new(x.sizes().iter().take(mask_rank))?, DType::Bool),
            };
            let axis = joined.shape().axis(axis)?;
            let mask = if axis < mask_rank {
                Some(Tensor::concatenate(
                    &inputs.iter().map(mask_of).try_vec()?,
                    axis as isize,
                )?)
            } else {
                joint_mask(inputs)?
            };
            Ok(vec![joined.with_mask(mask.as_ref())])
        }))
    }
}

impl Stock for Concatenate {
    fn takes(&self) -> Takes {
        Takes::Inputs(1..=usize::MAX)
    }

    fn consumes_mask(&self) -> bool {
        true
    }
}

class! {
    /// The dot product of two inputs, sample by sample.
    pub Dot: Layer (
        /// The axis that is summed over: one for both inputs, or one for each.
        axes: [isize; 2],
    ) {
        /// Whether the vectors are given length one first, which makes it their cosine.
        normalize: bool = false,
    }
    positional: 2, unimplemented: []
}

impl Definition for Dot {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self { axes, normalize } = *self;
        Ok(Box::new(move |call| {
            let mut matrices = Vec::new();
            let mut result = Vec::from_iter(call.inputs[0].sizes().iter().take(1));
            for (x, axis) in call.inputs.iter().zip(axes) {
                let summed = x.shape().axis(axis)? as isize;
                ensure!(
                    summed > 0,
                    Argument,
                    "a dot product cannot be taken over the batch axis"
                );
                let order = x
                    .axes()
                    .into_iter()
                    .filter(|&other| other != summed)
                    .chain([summed]);
                let mut x = x.permute(Vec::from_iter(order))?;
                if normalize {
                    x = x.in_full_precision(|x| {
                        x / x
                            .square()?
                            .reduce(Reduction::Sum, [-1], true)?
                            .maximum(1e-14)?
                            .sqrt()?
                    })?;
                }
                // As `[batch, the other axes, the summed one]`.
                let others = 1..x.rank() - 1;
                result.extend(x.sizes().of(others.clone()));
                matrices.push(
                    x.reshape_to(
                        x.sizes()
                            .splice(others.clone(), [x.sizes().product(others)])?,
                    )?,
                );
            }
            if result.len() == 1 {
                result.push(1.into());
            }
            let products = matrices[0].apply_as_f32(
                MatMul {
                    transposed: [false, true],
                },
                &[&matrices[1]],
            )?;
            Ok(vec![products.reshape_to(Sizes::new(result)?)?])
        }))
    }
}

impl Stock for Dot {
    fn takes(&self) -> Takes {
        Takes::Inputs(2..=2)
    }
}
