//! The sweeps of the kernels that move elements: transposes, strided copies, gathers and scatters.

use alloc::vec;

use super::*;
use crate::{
    cpu::movement::transpose::{BAND, MIN_SIDE},
    dtype::DType,
    ext::TensorExt,
    op,
};

/// A tensor of three axes whose elements are easy to tell apart, with its values.
struct Numbered {
    tensor: Tensor,
    values: Vec<f64>,
}

impl Numbered {
    fn new(engine: &Engine, rng: &mut Rng, shape: [usize; 3], dtype: DType) -> Result<Self> {
        let limit = if dtype.size() == 4 { 1 << 20 } else { 256 };
        let values: Vec<f64> = (0..shape.iter().product())
            .map(|_| rng.below(limit) as f64)
            .collect();
        Ok(Self {
            tensor: engine.tensor_from_fn(shape, dtype, |at| values[at])?,
            values,
        })
    }

    /// Checks that `result` has this `shape`, and at each index the element at `source(index)`, or
    /// else one.
    #[track_caller]
    fn check(
        &self,
        result: Tensor,
        shape: [usize; 3],
        source: impl Fn([usize; 3]) -> Option<[usize; 3]>,
    ) -> Tensor {
        assert_eq!(result.shape(), shape);
        let own = self.tensor.shape();
        let element = |[a, b, c]: [usize; 3]| self.values[(a * own[1] + b) * own[2] + c];
        let mut expected = Vec::with_capacity(result.size());
        for a in 0..shape[0] {
            for b in 0..shape[1] {
                expected.extend((0..shape[2]).map(|c| source([a, b, c]).map_or(1.0, element)));
            }
        }
        assert_within(&values(&result), &expected, 0.0, "the copy");
        result
    }
}

#[test]
fn transposes_are_right_across_squares_and_bands() {
    let cases = |isa: Isa, _: &mut Rng| {
        let mut cases = vec![([3, 0, 9], DType::F32)];
        for side in [MIN_SIDE, 2 * isa.lanes(), BAND, 2 * BAND] {
            cases.extend(around(side).map(|side| ([side, 2, BAND + 3], DType::F32)));
            cases.extend(around(side).map(|side| ([2, BAND + 3, side], DType::I32)));
        }
        let large = [9, FOR_ALL_THREADS / (9 * 67) + 1, 67];
        cases.extend([(large, DType::F32), (large, DType::BF16)]);
        cases
    };
    sweep(cases, |&(shape, dtype), engine, rng| {
        let x = Numbered::new(engine, rng, shape, dtype)?;
        let mut results = Vec::new();
        for order in [[0, 2, 1], [2, 1, 0], [1, 2, 0], [1, 0, 2]] {
            let source = |index: [usize; 3]| {
                let mut source = [0; 3];
                (0..3).for_each(|axis| source[order[axis]] = index[axis]);
                Some(source)
            };
            let result = x.tensor.permute(order.map(|axis| axis as isize))?;
            results.push(x.check(result, order.map(|axis| shape[axis]), source));
        }
        Ok(results)
    });
}

#[test]
fn slices_flips_pads_and_joins_are_right_across_threads() {
    let cases = |_, _: &mut Rng| {
        vec![
            ([3, FOR_ALL_THREADS / (3 * 37) + 1, 37], DType::F32),
            ([FOR_ALL_THREADS / 10 + 1, 5, 1], DType::BF16),
            ([1, 3, FOR_ALL_THREADS / 6 + 1], DType::U8),
            ([3, 0, 5], DType::F32),
            ([0, 3, 5], DType::F32),
        ]
    };
    sweep(cases, |&(shape, dtype), engine, rng| {
        let [outer, len, inner] = shape;
        let x = Numbered::new(engine, rng, shape, dtype)?;
        let start = len / 3;
        let flipped = x.tensor.flip(1)?;
        let sliced = x.tensor.slice(1, start as isize..)?;
        let padded = x.tensor.pad([[0, 0], [2, 1], [0, 0]], 1.0)?;
        let joined = Tensor::concatenate(&[sliced.clone(), x.tensor.clone()], 1)?;
        Ok(vec![
            x.check(flipped, shape, |[a, b, c]| Some([a, len - 1 - b, c])),
            x.check(sliced, [outer, len - start, inner], |[a, b, c]| {
                Some([a, start + b, c])
            }),
            x.check(padded, [outer, len + 3, inner], |[a, b, c]| {
                (2..len + 2).contains(&b).then(|| [a, b - 2, c])
            }),
            x.check(joined, [outer, 2 * len - start, inner], |[a, b, c]| {
                Some([a, (start + b) % len, c])
            }),
        ])
    });
}

#[test]
fn a_run_of_rows_is_right_across_threads() {
    // The kernel counts eight bytes to a cycle, and each row has 148.
    let shape = [4 * FOR_ALL_THREADS / 148 + 10, 1, 37];
    sweep(
        |_, _| vec![0, 7],
        |&first, engine, rng| {
            let x = Numbered::new(engine, rng, shape, DType::F32)?;
            let count = shape[0] - 7;
            let rows = x.tensor.rows_at(&engine.scalar(first as f64)?, count)?;
            Ok(vec![x.check(rows, [count, 1, 37], |[a, b, c]| {
                Some([first + a, b, c])
            })])
        },
    );
}

#[derive(Debug)]
struct Gather {
    /// Indices pick along the middle axis.
    shape: [usize; 3],
    count: usize,
    dtype: DType,
    index_type: DType,
}

fn gathers(_: Isa, _: &mut Rng) -> Vec<Gather> {
    let mut cases = Vec::new();
    // Single elements, short rows and long ones. Few indices end before the prefetch starts.
    for (inner, many) in [(1, 1001), (5, 401), (700, 45)] {
        for count in [0, 1, 3, 17, many] {
            for (dtype, index_type) in [(DType::F32, DType::I32), (DType::BF16, DType::F32)] {
                cases.push(Gather {
                    shape: [3, 11, inner],
                    count,
                    dtype,
                    index_type,
                });
            }
        }
    }
    // Threads start in the middle of a run of indices, and share the clearing of a large table.
    cases.push(Gather {
        shape: [401, 5, 1],
        count: 3,
        dtype: DType::F32,
        index_type: DType::I32,
    });
    cases.push(Gather {
        shape: [1, FOR_ALL_THREADS / 16, 33],
        count: 50,
        dtype: DType::F32,
        index_type: DType::I32,
    });
    cases
}

#[test]
fn gathers_and_scatters_are_right_across_row_sizes_and_threads() {
    sweep(gathers, |case, engine, rng| {
        let [outer, len, inner] = case.shape;
        let x = Numbered::new(engine, rng, case.shape, case.dtype)?;
        let picks: Vec<usize> = (0..case.count).map(|_| rng.below(len)).collect();
        let from_either_end =
            |at: usize| picks[at] as f64 - if rng.flip() { len as f64 } else { 0.0 };
        let indices = engine.tensor_from_fn([case.count], case.index_type, from_either_end)?;
        let picked_shape = [outer, case.count, inner];
        let gathered = x.check(x.tensor.take(&indices, 1)?, picked_shape, |[a, b, c]| {
            Some([a, picks[b], c])
        });

        let updates = engine.tensor_from_fn(picked_shape, DType::F32, |_| rng.below(100) as f64)?;
        let scattered = updates.apply_with(
            op::ScatterAdd {
                axis: 1,
                len: len.into(),
            },
            &[&indices],
        )?;
        let mut expected = vec![0.0; x.values.len()];
        for (row, update) in values(&updates).chunks(inner).enumerate() {
            let start = (row / case.count * len + picks[row % case.count]) * inner;
            expected[start..]
                .iter_mut()
                .zip(update)
                .for_each(|(total, value)| *total += value);
        }
        assert_within(&values(&scattered), &expected, 0.0, "the scatter");
        Ok(vec![gathered, scattered])
    });
}
