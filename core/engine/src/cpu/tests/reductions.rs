//! Reductions, running sums, sorting and softmax.

use super::*;
use crate::{cpu::narrow_rows, op::Reduction};

pub fn reduce(reduction: Reduction, xs: &[f64]) -> f64 {
    let mean = xs.iter().sum::<f64>() / xs.len() as f64;
    let first = |better: fn(&f64, &f64) -> bool| {
        (0..xs.len())
            .reduce(|best, i| if better(&xs[i], &xs[best]) { i } else { best })
            .unwrap()
    };
    match reduction {
        Reduction::Sum => xs.iter().sum(),
        Reduction::Mean => mean,
        Reduction::Variance => xs.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / xs.len() as f64,
        Reduction::Min => xs[first(f64::lt)],
        Reduction::Max => xs[first(f64::gt)],
        Reduction::ArgMin => first(f64::lt) as f64,
        Reduction::ArgMax => first(f64::gt) as f64,
    }
}

/// The positions of `shape`, grouped by their index on every axis but `axes`.
fn lines(shape: &[usize], axes: &[usize]) -> Vec<Vec<usize>> {
    let kept: Vec<_> = (0..shape.len())
        .map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] })
        .collect();
    let mut lines = vec![Vec::new(); kept.iter().product()];
    indices(shape)
        .enumerate()
        .for_each(|(at, index)| lines[position(&kept, &index)].push(at));
    lines
}

#[test]
fn reductions_match_the_reference_on_any_axes() {
    use Reduction::*;
    on_every_machine(300, |engine, rng| {
        let shape = awkward_shape(rng, 70_000);
        let reduction = rng.pick(&[Sum, Mean, Variance, Min, Max, ArgMin, ArgMax]);
        let axes: Vec<usize> = match reduction {
            ArgMin | ArgMax => vec![rng.below(shape.len())],
            _ => (0..shape.len()).filter(|_| rng.below(3) > 0).collect(),
        };
        let dtype = rng.pick(&[
            DType::F32,
            DType::F32,
            DType::U8,
            DType::I32,
            DType::Bool,
            DType::BF16,
        ]);
        let x = whole_numbers(engine, rng, &shape, dtype)?;
        let xs = values(&x);
        let signed: Vec<_> = axes.iter().map(|&axis| axis as isize).collect();
        let result = x.reduce(reduction, signed, rng.flip())?;
        let line = |line: Vec<usize>| {
            reduce(
                reduction,
                &line.iter().map(|&at| xs[at]).collect::<Vec<_>>(),
            )
        };
        let tolerance = if result.dtype() == DType::BF16 {
            2e-2
        } else {
            2e-6
        };
        assert_close(
            &result,
            &lines(&shape, &axes)
                .into_iter()
                .map(line)
                .collect::<Vec<_>>(),
            tolerance,
            (reduction, &x, &axes),
        );
        Ok(vec![result])
    });
}

#[test]
fn long_sums_stay_accurate() -> Result<()> {
    let tenths = engine().full([3_000_000, 2], 0.1, DType::F32)?;
    assert_close(&tenths.sum()?, &[600_000.0], 1e-6, "sum");
    assert_close(
        &tenths.reduce(Reduction::Sum, [0], false)?,
        &[300_000.0; 2],
        1e-6,
        "columns",
    );
    let far_from_zero = tenths
        .engine()
        .tensor_from_fn([1_000_000], DType::F32, |i| 1e6 + (i % 2) as f64)?;
    assert_close(&far_from_zero.variance()?, &[0.25], 1e-6, "variance");
    Ok(())
}

#[test]
fn extremes_report_nan_and_an_integer_sum_never_wraps() -> Result<()> {
    let x = engine().tensor([4], &[1.0, f32::NAN, 5.0, f32::NAN])?;
    assert!(x.max()?.item()?.is_nan() && x.min()?.item()?.is_nan());
    assert_eq!(
        (x.argmax(0)?.item()?, x.argsort(0)?.to_vec::<i32>()?),
        (1.0, vec![0, 2, 1, 3])
    );
    let large = x.engine().tensor([2], &[i32::MAX, 1])?;
    for result in [large.sum(), large.cumsum(0)] {
        assert!(
            result
                .unwrap_err()
                .message()
                .contains("does not fit in int32")
        );
    }
    let signed = x.engine().tensor([5], &[0.0f32, -3.0, -0.0, 2.0, -7.0])?;
    for signed in [signed.astype(DType::I32)?, signed] {
        assert_eq!(signed.argsort(0)?.to_vec::<i32>()?, [4, 1, 0, 2, 3]);
    }
    assert_eq!(x.slice(0, 0..0)?.sum()?.item()?, 0.0);
    Ok(())
}

#[test]
fn running_sums_sorting_and_softmax_match_the_reference() {
    on_every_machine(60, |engine, rng| {
        let shape = awkward_shape(rng, 20_000);
        let axis = rng.below(shape.len());
        let x = rng.tensor(engine, &shape).mul(20.0)?.round()?.add(100.0)?;
        let xs = values(&x);
        let mut expected = [(); 5].map(|()| vec![0.0; xs.len()]);
        for line in lines(&shape, &[axis]) {
            let mut order: Vec<usize> = (0..line.len()).collect();
            order.sort_by(|&i, &j| xs[line[i]].total_cmp(&xs[line[j]]));
            let log_total = line.iter().map(|&at| xs[at].exp()).sum::<f64>().ln();
            let mut running = 0.0;
            for (&at, from) in line.iter().zip(order) {
                running += xs[at];
                let row = [
                    running,
                    xs[line[from]],
                    from as f64,
                    (xs[at] - log_total).exp(),
                    xs[at] - log_total,
                ];
                expected
                    .iter_mut()
                    .zip(row)
                    .for_each(|(all, value)| all[at] = value);
            }
        }
        let at = axis as isize;
        let results = [
            x.cumsum(at)?,
            x.sort(at)?,
            x.argsort(at)?,
            x.softmax(at)?,
            x.log_softmax(at)?,
        ];
        for (which, (result, expected)) in results.iter().zip(&expected).enumerate() {
            assert_close(result, expected, 2e-6, (which, &x, axis));
        }
        Ok(results.into())
    });
}

#[test]
fn rows_with_ties_infinities_and_nan_give_the_same_whether_they_are_narrow_or_not() {
    on_every_machine(20, |engine, rng| {
        let shape = [rng.pick(&[1, 37]), 1 + rng.below(narrow_rows::MAX_WIDTH)];
        let special = [
            0.0,
            0.0,
            1.0,
            1.0,
            -2.0,
            f64::NEG_INFINITY,
            f64::INFINITY,
            f64::NAN,
        ];
        let kinds = 6 + rng.below(3);
        let narrow = engine.tensor_from_fn(shape, DType::F32, |_| rng.pick(&special[..kinds]))?;
        let targets = engine.tensor_from_fn(shape, DType::F32, |_| rng.pick(&[0.0, 0.0, 0.5]))?;
        let results = |added: usize| {
            let widen = |x: &Tensor, value| x.pad([[0, 0], [0, added]], value);
            let logits = widen(&narrow, f64::NEG_INFINITY)?;
            Ok::<_, crate::Error>(vec![
                logits.argmax(1)?,
                logits.reduce(Reduction::Max, [1], false)?,
                widen(&narrow, f64::INFINITY)?.reduce(Reduction::ArgMin, [1], false)?,
                logits.softmax(1)?.slice(1, ..shape[1] as isize)?,
                logits.log_softmax(1)?.slice(1, ..shape[1] as isize)?,
                logits.softmax_cross_entropy(&widen(&targets, 0.0)?)?,
            ])
        };
        for (index, (result, wide)) in results(0)?
            .iter()
            .zip(results(narrow_rows::MAX_WIDTH)?)
            .enumerate()
        {
            assert_close(result, &values(&wide), 1e-6, (index, &narrow));
        }
        Ok(vec![narrow.argmax(1)?])
    });
}

#[test]
fn fused_cross_entropy_matches_log_softmax() {
    on_every_machine(40, |engine, rng| {
        let rows = rng.pick(&[1, 7, 700]);
        let classes = rng.pick(AWKWARD);
        let logits = [rng.tensor(engine, &[rows, classes]).mul(60.0)?];
        let upstream = rng.tensor(engine, &[rows]);
        let labels = engine.tensor_from_fn(
            [rows],
            rng.pick(&[DType::I32, DType::U8, DType::F32]),
            |_| rng.below(classes) as f64,
        )?;
        let mut all = Vec::new();
        for (targets, sparse) in [
            (labels.one_hot(classes)?, true),
            (rng.tensor(engine, &[rows, classes]).abs()?, false),
        ] {
            let fused = |x: &[Tensor]| {
                if sparse {
                    x[0].sparse_softmax_cross_entropy(&labels)
                } else {
                    x[0].softmax_cross_entropy(&targets)
                }
            };
            let plain = |x: &[Tensor]| {
                x[0].log_softmax(-1)?
                    .mul(&targets)?
                    .reduce(Reduction::Sum, [-1], false)?
                    .neg()
            };
            let results = with_gradients(&logits, &upstream, fused)?;
            for (result, expected) in results
                .iter()
                .zip(with_gradients(&logits, &upstream, plain)?)
            {
                assert_close(result, &values(&expected), 1e-5, (&logits, sparse));
            }
            all.extend(results);
        }
        Ok(all)
    });
}
