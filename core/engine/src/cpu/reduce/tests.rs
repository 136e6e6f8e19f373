//! Reductions on both sides of each limit on lanes, blocks of columns and parts.

use alloc::{format, vec, vec::Vec};

use super::{LANE_TERMS, MAX_TASKS, MIN_PART, Reduce, SHORT, WIDTH};
use crate::{
    Engine, Tensor,
    backend::OpCall,
    cpu::{
        Isa,
        tests::{reductions::reduce, sweep::*},
    },
    dtype::DType,
    error::Result,
    op::{self, Reduction},
    shape::Spec,
    testing::*,
};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The middle axis is reduced.
    shape: [usize; 3],
    dtype: DType,
}

impl Case {
    fn check(&self, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
        use Reduction::*;
        let [outer, len, inner] = self.shape;
        // Whole numbers, so that sums are exact. Each extreme is there twice, anywhere in the line.
        let mut lines = vec![Vec::new(); outer * inner];
        for line in lines.iter_mut().filter(|_| len > 0) {
            line.extend((0..len).map(|_| 1.0 + rng.below(100) as f64));
            for extreme in [0.0, 0.0, 120.0, 120.0] {
                line[rng.below(len)] = extreme;
            }
        }
        let element = |at: usize| lines[at / (len * inner) * inner + at % inner][at / inner % len];
        let x = engine.tensor_from_fn(self.shape, self.dtype, element)?;

        let reductions: &[_] = if len == 0 {
            &[Sum]
        } else {
            &[Sum, Mean, Variance, Min, Max, ArgMin, ArgMax]
        };
        let mut results = Vec::new();
        for &reduction in reductions {
            let result = x.reduce(reduction, [1], false)?;
            let expected: Vec<f64> = lines
                .iter()
                .map(|line| result.dtype().round(reduce(reduction, line)))
                .collect();
            let tolerance = match (reduction, result.dtype()) {
                (Variance, DType::F32) => 2e-6,
                // Rounding may go to either neighbour.
                (Variance, _) => 1.0 / 128.0,
                _ => 0.0,
            };
            assert_close(&result, &expected, tolerance, format!("{reduction:?}"));
            results.push(result);
        }
        Ok(results)
    }
}

fn cases(_: Isa, rng: &mut Rng) -> Vec<Case> {
    let mut shapes = vec![[WIDTH + 1, 0, 1], [2, 0, WIDTH + 1], [0, 3, 2], [2, 3, 0]];
    // Single lines: their lanes, their parts, and the batches that their results are written in.
    for len in [SHORT, SHORT * LANE_TERMS, WIDTH * LANE_TERMS, 2 * MIN_PART] {
        shapes.extend(around(len).map(|len| [2, len, 1]));
    }
    shapes.extend(around(WIDTH).map(|outer| [outer, 5, 1]));
    shapes.extend(around(WIDTH).map(|outer| [outer, SHORT + 5, 1]));
    shapes.push([20 * WIDTH + 1, 7, 1]);
    // Columns: narrow ones that go several rows at a time, and wide ones that go in blocks.
    for inner in [WIDTH / 2, WIDTH, 2 * WIDTH] {
        shapes.extend(around(inner).map(|inner| [2, 2 * LANE_TERMS + 1, inner]));
    }
    shapes.extend(around(LANE_TERMS).map(|len| [1, len, WIDTH + 3]));
    shapes.push([1, MIN_PART + 1, 3]);
    shapes.push([2, 3 * MIN_PART / WIDTH + 1, WIDTH + 1]);
    shapes.push([1, MAX_TASKS * MIN_PART / WIDTH + 5, WIDTH]);
    let mut cases = Vec::new();
    for shape in shapes {
        cases.push(Case {
            shape,
            dtype: DType::F32,
        });
        if shape.iter().product::<usize>() < MAX_TASKS * MIN_PART {
            cases.push(Case {
                shape,
                dtype: rng.pick(&[DType::BF16, DType::BF16, DType::I32, DType::U8]),
            });
        }
    }
    cases
}

#[test]
fn reductions_are_right_across_lanes_blocks_and_parts() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_take_every_way_of_cutting_a_reduction() {
    assert_covers(cases, |case, _, branches| {
        let [outer, len, inner] = case.shape;
        // An operation with no results is never prepared.
        if outer * inner == 0 {
            return;
        }
        let op = op::Reduce {
            reduction: Reduction::Sum,
            axes: 1..2,
            keepdims: false,
        };
        let inputs = vec![Spec::new(case.shape, case.dtype).unwrap()];
        let outputs = vec![Spec::new([outer, inner], case.dtype).unwrap()];
        let parts = Reduce::new(
            &op,
            &OpCall {
                op: op.clone().into(),
                inputs,
                outputs,
                is_mixed_precision: false,
                is_in_place: false,
            },
        )
        .parts;
        branches.note("a single line in parts", parts > 1 && inner == 1);
        branches.note(
            "narrow columns in parts",
            parts > 1 && (2..WIDTH / 2).contains(&inner),
        );
        branches.note("blocks of columns in parts", parts > 1 && inner > WIDTH);
        branches.note("uneven parts", !len.is_multiple_of(parts));
        branches.note("the most parts", parts == MAX_TASKS);
    });
}
