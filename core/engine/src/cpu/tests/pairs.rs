//! The kernels that work in pairs of `bfloat16`, emulated and on the processor if it has them. Each must give what the
//! `float32` kernel gives for operands that were rounded beforehand.

use alloc::{format, vec, vec::Vec};

use super::sweep::matmul::{call, float_type, operand, run};
use crate::{
    Engine, Padding, Shape, Tensor, Window,
    backend::{OpCall, Work},
    cpu::{
        Isa,
        pairs::{MIN_COLUMNS, MIN_DEPTH},
    },
    dtype::DType,
    error::Result,
    op::{self, Op, TensorType},
    shape::IntoSizes,
    shape::Spec,
    testing::*,
};

/// Runs seeded cases on several numbers of threads, which must not change a bit.
fn with_pairs(cases: u64, case: impl Fn(&Engine, &mut Rng) -> Result<Vec<Tensor>>) {
    for isa in [Isa::WideBf16, Isa::detect()]
        .into_iter()
        .filter(|isa| isa.has_pairs())
    {
        for seed in 0..if is_slow() { cases / 10 } else { cases } {
            let [one, several] = [1, 3].map(|threads| {
                let results = with_time_limit(&format!("seed {seed} on {isa:?}"), || {
                    case(&guarded(isa, threads), &mut Rng::new(seed)).unwrap()
                });
                Vec::from_iter(results.iter().map(values))
            });
            assert!(one == several, "seed {seed} on {isa:?}");
        }
    }
}

fn compare(engine: &Engine, rng: &mut Rng, mut mixed: OpCall, terms: usize) -> Result<Tensor> {
    mixed.is_mixed_precision = true;
    let a = operand(engine, rng, mixed.inputs[0])?;
    let b = operand(engine, rng, mixed.inputs[1])?;
    let result = run(&mixed, &[&a, &b])?;
    let [a, b] = [a, b].map(|it| it.astype(DType::BF16).unwrap().astype(DType::F32).unwrap());
    let expected = run(&call(mixed.op, [a.spec(), b.spec()]), &[&a, &b])?;
    // Operands that were not rounded would be out by a hundred times this.
    assert_within(
        &values(&result),
        &values(&expected),
        1e-5 * (terms as f64).sqrt(),
        "the result",
    );
    Ok(result)
}

#[test]
fn matmuls_round_both_operands_at_any_size_and_layout() {
    with_pairs(60, |engine, rng| {
        let rows = rng.pick(&[5, 6, 11, 33, 130]);
        let depth = rng.pick(&[MIN_DEPTH, MIN_DEPTH + 1, 70, 641, 1282]);
        let columns = rng.pick(&[MIN_COLUMNS, 17, 48, 67, 270]);
        let transposed = [rng.flip(), rng.flip()];
        let batch = rng.pick(&[1, 1, 2]);
        let specs = [(0, [rows, depth]), (1, [depth, columns])].map(|(input, mut sizes)| {
            if transposed[input] {
                sizes.reverse();
            }
            Spec::new([batch, sizes[0], sizes[1]], float_type(rng)).unwrap()
        });
        Ok(vec![compare(
            engine,
            rng,
            call(op::MatMul { transposed }, specs),
            depth,
        )?])
    });
}

#[test]
fn convolutions_and_their_gradients_round_both_operands() {
    with_pairs(40, |engine, rng| {
        let mut window = Window::new([rng.pick(&[2, 3]), rng.pick(&[1, 3])])
            .padding(rng.pick(&[Padding::Same, Padding::Valid]));
        window = if rng.flip() {
            window.strides([rng.size(1, 3), rng.size(1, 2)])
        } else {
            window.dilation([rng.pick(&[1, 4]), rng.size(1, 2)])
        };
        let [channels, filters] = [0; 2].map(|_| rng.pick(&[16, 18, 32, 70]));
        let images = Shape::new([
            rng.size(2, 3),
            rng.pick(&[9, 23]),
            rng.pick(&[5, 12]),
            channels,
        ])?;
        let [down, across] = op::Slide::both(&window, &images);
        let source = Spec::new(images, DType::BF16)?;
        let kernel = Spec::new([down.taps, across.taps, channels, filters], DType::F32)?;
        let result = Spec::new(
            [images[0], down.positions, across.positions, filters],
            DType::BF16,
        )?;
        let backward = op::ConvInputGradient {
            window,
            images: images.into_sizes()?,
        };
        let either = [source, result].map(|spec| spec.with_dtype(float_type(rng)));
        Ok(vec![
            compare(
                engine,
                rng,
                call(op::Conv(window), [source, kernel]),
                kernel.shape.size() / filters,
            )?,
            compare(
                engine,
                rng,
                call(backward, [result, kernel]),
                kernel.shape.size() / channels,
            )?,
            compare(
                engine,
                rng,
                call(op::ConvKernelGradient(window), either),
                result.shape.size() / filters,
            )?,
        ])
    });
}

#[test]
fn attention_and_its_gradients_are_within_the_rounding_of_float32s() {
    with_pairs(10, |engine, rng| {
        let [queries, keys] = [0; 2].map(|_| rng.pick(&[17, 75, 301]));
        let [size, value_size] = [0; 2].map(|_| rng.pick(&[32, 33, 64]));
        let attention = op::Attention {
            causal: rng.flip(),
            scale: 0.2,
            dropout: 0.0,
        };
        let mut inputs = vec![
            rng.tensor(engine, &[2, queries, 2, size]),
            rng.tensor(engine, &[2, keys, 1, size]),
            rng.tensor(engine, &[2, keys, 1, value_size]),
            engine.zeros([0], DType::Bool)?,
            engine.zeros([2], DType::I32)?,
        ];
        let both_ways = |op: Op, inputs: &[Tensor]| {
            let types = Vec::from_iter(inputs.iter().map(|input| TensorType::fixed(input.spec())));
            let outputs = Vec::from_iter(
                op.outputs(&Vec::from_iter(&types))?
                    .iter()
                    .map(TensorType::spec),
            );
            let [exact, rounded] = [false, true].map(|is_mixed_precision| {
                let mut call = OpCall::new(
                    &op,
                    inputs.iter().map(Tensor::spec).collect(),
                    outputs.clone(),
                );
                call.is_mixed_precision = is_mixed_precision;
                engine
                    .run(&Work::Op(call), &Vec::from_iter(inputs), &outputs)
                    .unwrap()
            });
            for (exact, rounded) in exact
                .iter()
                .zip(&rounded)
                .map(|(a, b)| (values(a), values(b)))
            {
                assert!(exact != rounded);
                assert_within(&rounded, &exact, 0.02 * largest(&exact), "attention");
            }
            Ok::<_, crate::Error>(rounded)
        };
        let mut results = both_ways(attention.into(), &inputs)?;
        let upstream = rng.tensor(engine, &results[0].shape());
        let centres = upstream
            .mul(&results[0])?
            .reduce(crate::Reduction::Sum, [-1], false)?;
        inputs.extend([
            upstream,
            results[1].clone(),
            centres.reshape_to(results[1].shape())?,
        ]);
        results.extend(both_ways(op::AttentionGradient(attention).into(), &inputs)?);
        Ok(results)
    });
}
