//! Both kernels against attention in ordinary operations, at sizes on each side of their tiles.

use alloc::vec::Vec;

use super::{BAND_QUERIES, BLOCK_KEYS, TASK_QUERIES};
use crate::{
    DType, Engine, Result, Tensor,
    cpu::tests::with_gradients,
    gradient::composed,
    op::Attention,
    tensor::TensorExt,
    testing::{Rng, assert_close, on_every_machine, values},
};

fn compare(
    engine: &Engine,
    rng: &mut Rng,
    [batch, queries, keys]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let key_heads = rng.pick(&[1, 2]);
    let heads = key_heads * rng.pick(&[1, 1, 3]);
    let [size, value_size] = [0; 2].map(|_| rng.pick(&[1, 5, 16, 33]));
    let op = Attention {
        causal: rng.flip(),
        scale: 0.7,
        dropout: rng.pick(&[0.0, 0.3]),
    };
    let mask = match rng.below(3) {
        0 => engine.zeros([0], DType::Bool)?,
        // Padding, which leaves some samples with no key at all.
        1 => {
            let lengths = rng
                .tensor(engine, &[batch, 1, 1, 1])
                .add(0.7)?
                .mul(keys as f64)?;
            engine.count_to(keys)?.less(lengths)?
        }
        _ => {
            let shape = [batch, heads, queries, keys].map(|full| rng.pick(&[1, full]));
            rng.tensor(engine, &shape).greater(-0.3)?
        }
    };
    let seeds = rng.tensor(engine, &[batch]).mul(1e9)?.astype(DType::I32)?;
    let inputs = [
        rng.tensor(engine, &[batch, queries, heads, size])
            .mul(3.0)?,
        rng.tensor(engine, &[batch, keys, key_heads, size]),
        rng.tensor(engine, &[batch, keys, key_heads, value_size]),
    ];
    let upstream = rng.tensor(engine, &[batch, queries, heads, value_size]);
    let fused = with_gradients(&inputs, &upstream, |x| {
        x[0].apply_with(op, &[&x[1], &x[2], &mask, &seeds])
    })?;
    let plain = with_gradients(&inputs, &upstream, |x| {
        let operands = [x, &[mask.clone(), seeds.clone()]].concat();
        Ok(composed::attention(op, &operands)?.swap_remove(0))
    })?;
    for (fused, plain) in fused.iter().zip(&plain) {
        assert_close(
            fused,
            &values(plain),
            1e-4,
            (op, mask.shape(), fused.shape()),
        );
    }
    Ok(fused)
}

#[test]
fn small_attention_agrees_with_its_composed_form() {
    on_every_machine(40, |engine, rng| {
        let sizes = [rng.size(1, 3), rng.size(1, 40), rng.size(1, 40)];
        compare(engine, rng, sizes)
    });
}

#[test]
fn attention_of_several_tiles_agrees_too() {
    on_every_machine(8, |engine, rng| {
        let queries = rng.pick(&[1, BAND_QUERIES + 1, TASK_QUERIES + 7]);
        let keys = rng.pick(&[BLOCK_KEYS, BLOCK_KEYS + 1, BLOCK_KEYS + 45]);
        compare(engine, rng, [1, queries, keys])
    });
}

#[test]
fn dropout_keeps_its_share_of_the_scores_and_differs_between_rows() -> Result<()> {
    let engine = crate::testing::engine();
    let op = Attention {
        causal: false,
        scale: 1.0,
        dropout: 0.25,
    };
    let zeros = engine.zeros([2, 100, 2, 1], DType::F32)?;
    let identity = engine
        .eye(100, DType::F32)?
        .expand_dims(1)?
        .broadcast_to([2, 100, 2, 100])?;
    let operands = [
        &zeros,
        &identity,
        &engine.zeros([0], DType::Bool)?,
        &engine.tensor([2], &[7, 8])?,
    ];
    let kept = zeros.apply_with(op, &operands)?.greater(0)?;
    assert!((kept.mean()?.item()? - 0.75).abs() < 0.01);
    for axis in 0..4 {
        let agreement = kept.equal(kept.flip(axis)?)?.mean()?;
        assert_close(&agreement, &[0.625], 0.02, axis);
    }
    Ok(())
}
