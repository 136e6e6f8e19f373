//! Aligning targets, sample weights and masks with a model's outputs, without silent broadcasting.

use crate::{
    Result, Shape, Tensor,
    ext::TensorExt,
    op::{Activations, Binary, Function, Op, Softmax, Unary},
};

/// Refuses outputs whose recorded operation does not give probabilities: a matmul, a convolution or
/// a recurrence, with or without a bias, or an activation such as ReLU. `user` is the loss or
/// metric that asks.
pub(crate) fn expect_probabilities(outputs: &Tensor, user: &str, help: &str) -> Result<()> {
    use Unary::*;
    let is_matmul = |op: &Op| matches!(op.signature().activations, Activations::Made);
    let is_other_activation = |op: &Op| match op {
        Op::Elementwise(op) => matches!(
            op.function,
            Function::Unary(Relu | Elu | Selu | Tanh | Softplus)
        ),
        _ => matches!(op, Op::Softmax(Softmax { log: true })),
    };
    let before_bias = outputs.made_by(
        |op| matches!(op, Op::Elementwise(op) if op.function == Function::Binary(Binary::Add)),
    );
    let unbiased = before_bias.as_ref().unwrap_or(outputs);
    let is_not_probability =
        outputs.made_by(is_other_activation).is_some() || unbiased.made_by(is_matmul).is_some();
    ensure!(
        !is_not_probability,
        Argument,
        "{user} needs probabilities, but the model's last layer does not give them";
        "{help}"
    );
    Ok(())
}

/// A weight for each sample, or each step, lined up with `values`.
pub(crate) fn weights_for(weights: &Tensor, values: &Tensor) -> Result<Tensor> {
    let weights = if weights.rank() == values.rank() + 1 {
        aligned(weights, values.shape()).unwrap_or(Ok(weights.clone()))?
    } else {
        weights.clone()
    };
    ensure!(
        values.shape().starts_with(&weights.shape()),
        Shape,
        "sample weights of shape {} do not suit values of shape {}",
        weights.shape(),
        values.shape();
        "give a weight for each sample or each step; a custom function must give a value for each"
    );
    weights.lined_up_with(values)
}

/// Which of `values` count, if they or the outputs that they come from are masked.
pub(crate) fn mask_for(outputs: &Tensor, values: &Tensor) -> Result<Option<Tensor>> {
    let masks = [outputs.mask(), values.mask()].into_iter().flatten();
    let suited = masks.filter(|mask| values.shape().starts_with(&mask.shape()));
    suited
        .map(|mask| mask.lined_up_with(values)?.broadcast_to(values.sizes()))
        .reduce(|a, b| a?.minimum(b?))
        .transpose()
}

/// The number of classes in outputs of this shape.
pub(crate) fn classes(outputs: Shape) -> usize {
    outputs.last().copied().unwrap_or(1)
}

/// `targets` reshaped to `needed`, or `None` if the shapes differ by more than a last axis of size
/// one.
pub(crate) fn aligned(targets: &Tensor, needed: Shape) -> Option<Result<Tensor>> {
    let actual = targets.shape();
    let one_longer = |long: &Shape, short: &Shape| long.split_last() == Some((&1, short));
    if actual == needed {
        Some(Ok(targets.clone()))
    } else if one_longer(&actual, &needed) {
        Some(targets.squeeze_axis(-1))
    } else {
        one_longer(&needed, &actual).then(|| targets.expand_dims(-1))
    }
}

/// The class id of each target, whether the targets are one-hot, class ids or binary.
pub(crate) fn class_ids(targets: &Tensor, output: Shape) -> Result<Tensor> {
    match targets.shape().last() {
        Some(1) if targets.rank() > 1 => targets.squeeze_axis(-1)?.round(),
        Some(_) if targets.rank() == output.rank().max(2) => targets.argmax(-1),
        _ => targets.round(),
    }
}
