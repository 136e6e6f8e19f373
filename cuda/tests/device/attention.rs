//! Attention in both directions, with every option and past a tile's rows and columns.

use super::*;

#[test]
fn attention_and_its_gradients_agree() {
    agree(30, 1e-4, |engine, rng| {
        let batch = rng.pick(&[1, 2]);
        let [queries, keys] = [0; 2].map(|_| rng.pick(&[1, 7, 37, 64, 70]));
        let key_heads = rng.pick(&[1, 2]);
        let heads = key_heads * rng.pick(&[1, 2]);
        let [size, value_size] = [0; 2].map(|_| rng.pick(&[1, 8, 8, 68, 131]));
        let op = op::Attention {
            causal: rng.flip(),
            scale: 0.5,
            dropout: rng.pick(&[0.0, 0.3]),
        };
        let mask_shape = [batch, heads, queries, keys].map(|full| rng.pick(&[1, full]));
        let mask = rng
            .floats(engine, if rng.flip() { &mask_shape } else { &[0] })?
            .greater(-0.3)?;
        let seeds = engine.count_to(batch)?.sub(1)?;
        let inputs = [
            rng.floats(engine, &[batch, queries, heads, size])?,
            rng.floats(engine, &[batch, keys, key_heads, size])?,
            rng.floats(engine, &[batch, keys, key_heads, value_size])?,
        ];
        let upstream = rng.floats(engine, &[batch, queries, heads, value_size])?;
        let attend = || inputs[0].apply_with(op, &[&inputs[1], &inputs[2], &mask, &seeds]);
        let sources = inputs.each_ref().map(Into::into);
        let (_, mut results) =
            engine.differentiate(&sources, || attend()?.mul(&upstream)?.sum())?;
        results.push(attend()?);
        Ok(results)
    });
}
