//! Random numbers, by their statistics.

use super::*;
use crate::{RandomStream, op::Distribution};

const COUNT: usize = 200_003;

fn normal_cdf(z: f64) -> f64 {
    0.5 + 0.5 * libm::erf(z / 2f64.sqrt())
}

/// The Kolmogorov-Smirnov test, at a level that a right generator fails once in about 100,000
/// seeds.
fn assert_follows(sample: &Tensor, cdf: impl Fn(f64) -> f64) -> Result<()> {
    let gaps = values(&sample.sort(0)?)
        .into_iter()
        .enumerate()
        .map(|(i, x)| (cdf(x) - i as f64 / COUNT as f64).abs());
    let widest = gaps.fold(0.0, f64::max);
    assert!(
        widest * (COUNT as f64).sqrt() < 2.5,
        "the distribution is off by {widest}"
    );
    Ok(())
}

#[test]
fn a_stream_moves_on_past_the_largest_int32() -> Result<()> {
    let engine = engine();
    let stream = RandomStream::from_state(Variable::new(&engine.tensor([2], &[i32::MAX, -1])?)?)?;
    stream.draw([0], Distribution::Integers { low: 0, high: 2 })?;
    assert_eq!(stream.state().value()?.to_vec::<i32>()?, [i32::MIN, 0]);
    Ok(())
}

#[test]
fn each_distribution_has_its_shape_and_its_bounds() {
    on_every_machine(1, |engine, _| {
        let uniform = engine.random(
            [COUNT],
            Distribution::Uniform {
                low: -1.0,
                high: 3.0,
            },
        )?;
        assert_follows(&uniform, |x| (x + 1.0) / 4.0)?;
        let normal = engine.random(
            [COUNT],
            Distribution::Normal {
                mean: 1.0,
                stddev: 2.0,
            },
        )?;
        assert_follows(&normal, |x| normal_cdf((x - 1.0) / 2.0))?;
        let beyond_three = normal.sub(1.0)?.abs()?.greater(6.0)?.sum()?.item()?;
        assert!(
            (450.0..630.0).contains(&beyond_three),
            "{beyond_three} values are in the tails, not about 540"
        );
        let cut = engine.random(
            [COUNT],
            Distribution::TruncatedNormal {
                mean: 0.0,
                stddev: 1.0,
            },
        )?;
        assert_follows(&cut, |x| {
            (normal_cdf(x) - normal_cdf(-2.0)) / (normal_cdf(2.0) - normal_cdf(-2.0))
        })?;
        assert!(cut.abs()?.max()?.item()? <= 2.0);
        let narrow = engine.random(
            [1000],
            Distribution::Uniform {
                low: 1e6,
                high: 1e6 + 0.125,
            },
        )?;
        assert!(narrow.max()?.item()? < 1e6 + 0.125);
        let dice = engine.random([COUNT], Distribution::Integers { low: -2, high: 4 })?;
        let shares = dice
            .add(2)?
            .one_hot(6)?
            .reduce(crate::Reduction::Mean, [0], false)?;
        assert_close(&shares, &[1.0 / 6.0; 6], 4e-3, "dice");
        Ok(vec![uniform, normal, cut, dice])
    });
}

#[test]
fn neighbours_and_successive_draws_are_uncorrelated() -> Result<()> {
    let stream = RandomStream::new(&engine(), 0);
    let draw = || {
        stream.draw(
            [COUNT],
            Distribution::Normal {
                mean: 0.0,
                stddev: 1.0,
            },
        )
    };
    let first = draw()?;
    let second = draw()?;
    let lagged =
        |lag: isize| -> Result<_> { Ok((first.slice(0, lag..)?, first.slice(0, ..-lag)?)) };
    for pair in [
        Ok((first.clone(), second)),
        lagged(1),
        lagged(2),
        lagged(1024),
    ] {
        let (a, b) = pair?;
        assert_close(&a.mul(b)?.mean()?, &[0.0], 0.01, "correlation");
    }
    Ok(())
}

#[test]
fn every_order_of_a_permutation_is_as_likely() -> Result<()> {
    let engine = engine();
    let mut counts = alloc::collections::BTreeMap::<Vec<i32>, usize>::new();
    for _ in 0..6000 {
        *counts.entry(engine.permutation(3)?.to_vec()?).or_default() += 1;
    }
    assert!(
        counts.len() == 6 && counts.values().all(|count| (880..1120).contains(count)),
        "{counts:?}"
    );
    Ok(())
}
