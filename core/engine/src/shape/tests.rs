//! Sizes against the numbers that they stand for.

use alloc::vec::Vec;

use super::*;
use crate::testing::Rng;

fn variables<const N: usize>() -> [Size; N] {
    [(); N].map(|()| Size::variable(Unknown::InputAxis { is_batch: false }))
}

#[test]
fn simplifying_never_changes_a_value() {
    use Arithmetic::*;
    let mut evaluated = 0;
    for seed in 0..2000 {
        let mut rng = Rng::new(seed);
        let open = variables::<2>();
        let values = [(); 2].map(|()| rng.below(40) as i64);
        let mut pool: Vec<(Size, i64)> = open.iter().cloned().zip(values).collect();
        for _ in 0..8 {
            let number = rng.below(12) as i64 - 3;
            pool.push((number.into(), number));
            let (a, a_value) = pool[rng.below(pool.len())].clone();
            let (b, b_value) = pool[rng.below(pool.len())].clone();
            let arithmetic = rng.pick(&[Add, Add, Mul, FloorDiv, FloorDiv, Min, Max, ShownAs]);
            if arithmetic != FloorDiv || b_value != 0 {
                pool.push((
                    arithmetic.apply(&a, &b),
                    arithmetic.of_numbers(a_value, b_value),
                ));
            }
        }
        let known = |size: &Size| Some(values[open.iter().position(|open| open == size)?].into());
        for (size, value) in &pool {
            if let Some(result) = size.substitute(&known) {
                assert_eq!(result.fixed(), Some(*value), "seed {seed}");
                evaluated += usize::from(size.fixed().is_none());
            }
        }
    }
    assert!(evaluated > 10_000, "{evaluated}");
}

#[test]
fn the_sizes_that_layers_make_simplify() {
    let [batch, height, width] = variables();
    assert_eq!((&height - 2) / 2 + 1, &height / 2);
    assert_eq!(&height / 2 / 2, &height / 4);
    assert_eq!(&height / 2 * 2 / 2, &height / 2);
    assert_eq!(&batch * &height * 4 / (&batch * 8), &height / 2);
    let pixels = (&height - 2) * (&width - 2);
    assert_eq!(
        &batch * &pixels * 8 / (&batch * (&height - 2)),
        (&width - 2) * 8
    );
    assert_eq!((&batch * &pixels * 8 / (&pixels * &batch)).fixed(), Some(8));
}

#[test]
fn sizes_may_be_equal_unless_they_cannot() {
    let [a, b] = variables();
    assert!(a.may_equal(&b) && a.may_equal(&(&a / 2 * 2)) && a.may_equal(&a.min(512)));
    assert!(!a.may_equal(&(&a - 1)) && !a.may_equal(&(&a * 2)) && !a.may_equal(&4.into()));
}

#[test]
fn an_expression_stops_growing() {
    let [mut size] = variables();
    for _ in 0..10_000 {
        size = (&size * &size + 1) / 3;
    }
    assert!(size.atoms() <= size::MOST_ATOMS);
}
