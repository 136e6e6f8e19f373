//! Kernels that move elements, by pattern or by index.

use super::*;

/// Checks that each element of `result` is the one of `x` at `source(index)`, or else `fill`.
fn check(
    result: Tensor,
    x: &Tensor,
    fill: f64,
    source: impl Fn(Vec<usize>) -> Option<Vec<usize>>,
) -> Tensor {
    let xs = values(x);
    let shape = result.shape();
    let expected = indices(&shape)
        .map(|index| source(index).map_or(fill, |index| xs[position(&x.shape(), &index)]));
    assert_close(&result, &expected.collect::<Vec<_>>(), 0.0, (x, &result));
    assert_eq!(result.dtype(), x.dtype());
    result
}

#[test]
fn transposing_by_squares_moves_every_bit() {
    on_every_machine(30, |engine, rng| {
        let shape = [0; 4].map(|axis| {
            rng.pick(if axis % 2 == 0 {
                &[1, 8, 19]
            } else {
                &[9, 16, 37]
            })
        });
        let order = rng.pick(&[[0, 1, 3, 2], [3, 2, 1, 0], [0, 3, 1, 2], [2, 3, 0, 1]]);
        // As floats, many of these are NaN.
        let x = engine.tensor_from_fn(shape, DType::I32, |position| -17.0 * position as f64)?;
        let result = x.permute(order.map(|axis| axis as isize))?;
        let source = |index: Vec<usize>| {
            [0, 1, 2, 3].map(|axis| index[order.iter().position(|&from| from == axis).unwrap()])
        };
        let moved = result.shape();
        let expected = indices(&moved).map(|index| -17.0 * position(&shape, &source(index)) as f64);
        assert_close(&result, &expected.collect::<Vec<_>>(), 0.0, (shape, order));
        Ok(vec![result])
    });
}

#[test]
fn moved_elements_land_where_the_reference_puts_them() {
    on_every_machine(60, |engine, rng| {
        let shape = awkward_shape(rng, 25_000);
        let dtype = rng.pick(DType::ALL);
        let x = whole_numbers(engine, rng, &shape, dtype)?;
        let axis = rng.below(shape.len());
        let at = axis as isize;
        let len = shape[axis];
        let along = |result, source: &dyn Fn(usize) -> Option<usize>| {
            check(result, &x, 1.0, |mut index| {
                index[axis] = source(index[axis])?;
                Some(index)
            })
        };
        let start = rng.below(len);
        let before = rng.below(3);
        let count = rng.below(len) + 1;
        let mut widths = vec![[0, 0]; shape.len()];
        widths[axis] = [before, rng.below(3)];
        let mut repeats = vec![1; shape.len()];
        repeats[axis] = 2;
        let picked: Vec<i32> = (0..rng.below(9))
            .map(|_| rng.below(2 * len) as i32 - len as i32)
            .collect();
        let mut order: Vec<usize> = (0..shape.len()).collect();
        order.rotate_left(rng.below(shape.len()));
        order.swap(0, axis);
        let first_row = rng.below(shape[0]);

        Ok(vec![
            along(x.flip(at)?, &|i| Some(len - 1 - i)),
            along(
                x.slice(at, start as isize..(start + count) as isize)?,
                &|i| Some(start + i),
            ),
            along(x.pad(widths, 1.0)?, &|i| {
                i.checked_sub(before).filter(|&i| i < len)
            }),
            along(x.tile(repeats)?, &|i| Some(i % len)),
            along(
                Tensor::concatenate(
                    &[
                        x.slice(at, start as isize..)?,
                        x.slice(at, 0..0)?,
                        x.clone(),
                    ],
                    at,
                )?,
                &|i| Some((start + i) % len),
            ),
            along(
                x.take(&engine.tensor([picked.len()], &picked)?, at)?,
                &|i| Some(picked[i].rem_euclid(len as i32) as usize),
            ),
            check(
                x.permute(order.iter().map(|&axis| axis as isize).collect::<Vec<_>>())?,
                &x,
                0.0,
                |index| {
                    (0..shape.len())
                        .map(|axis| Some(index[order.iter().position(|&from| from == axis)?]))
                        .collect()
                },
            ),
            check(
                x.rows_at(&engine.scalar(first_row as f64)?, shape[0] - first_row)?,
                &x,
                0.0,
                |mut index| {
                    index[0] += first_row;
                    Some(index)
                },
            ),
        ])
    });
}

#[test]
fn the_gradient_of_take_adds_up_repeated_indices() {
    on_every_machine(30, |engine, rng| {
        let [outer, len, inner] = [0; 3].map(|_| rng.pick(&AWKWARD[..10]));
        let count = rng.pick(AWKWARD);
        let x = rng.tensor(engine, &[outer, len, inner]);
        let upstream = rng.tensor(engine, &[outer, count, inner]);
        let picked = engine.tensor_from_fn([count], DType::I32, |_| rng.below(len) as f64)?;
        let mut expected = vec![0.0; x.size()];
        let picks = values(&picked);
        for (index, g) in indices(&upstream.shape()).zip(values(&upstream)) {
            expected[position(&x.shape(), &[index[0], picks[index[1]] as usize, index[2]])] += g;
        }
        let results = with_gradients(&[x], &upstream, |x| x[0].take(&picked, 1))?;
        assert_close(&results[1], &expected, 1e-5, &upstream);
        Ok(results)
    });
}

#[test]
fn bad_indices_are_errors_that_name_the_value() -> Result<()> {
    let engine = engine();
    let x = engine.zeros([3, 2], DType::F32)?;
    let of = |value: f32| engine.tensor([3], &[0.0, value, 0.0]);
    for (result, expected) in [
        (
            x.take(&of(3.0)?, 0),
            "index 3 is out of range for an axis of size 3",
        ),
        (x.take(&of(-4.0)?, 0), "index -4 is out of range"),
        (x.take(&of(0.5)?, 0), "whole numbers, not 0.5"),
        (x.take(&of(f32::NAN)?, 0), "whole numbers, not NaN"),
        (of(-1.0)?.one_hot(2), "-1 is not a class id for 2 classes"),
        (
            x.sparse_softmax_cross_entropy(&of(2.0)?),
            "2 is not a class id for 2 classes",
        ),
        (
            x.rows_at(&engine.scalar(2.0)?, 2),
            "there are not 2 rows from row 2 on",
        ),
    ] {
        let error = result.unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
    Ok(())
}
