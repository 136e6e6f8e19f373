//! Matmuls on both sides of each block size, and of the hand-over to matrixmultiply.

use alloc::{vec, vec::Vec};

use super::{
    L2_FLOATS, MIN_COPIED_FOR, MIN_COPIED_SIDE, MatMul, TILE_ROWS, panel,
    tiling::{BLOCK_FLOATS, FEW_ROWS, LARGE_SIDE, MAX_DEPTH},
};
use crate::{
    Engine, Tensor,
    backend::OpCall,
    cpu::{
        Isa, Machine,
        tests::sweep::{matmul::*, *},
    },
    dtype::DType,
    error::Result,
    op,
    shape::Spec,
    testing::*,
};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// How many matrices A and B each have: as many as the other, or one.
    batches: [usize; 2],
    rows: usize,
    depth: usize,
    columns: usize,
    transposed: [bool; 2],
    dtypes: [DType; 2],
    epilogue: Option<Epilogue>,
}

impl Case {
    fn plain([rows, depth, columns]: [usize; 3]) -> Self {
        Self {
            batches: [1; 2],
            rows,
            depth,
            columns,
            transposed: [false; 2],
            dtypes: [DType::F32; 2],
            epilogue: None,
        }
    }

    /// With seeded layouts, types and epilogue.
    fn varied(self, rng: &mut Rng) -> Self {
        Self {
            transposed: [rng.flip(), rng.flip()],
            dtypes: [float_type(rng), float_type(rng)],
            epilogue: Some(rng.pick(&Epilogue::ALL)),
            ..self
        }
    }

    fn call(&self) -> OpCall {
        let matrices = [[self.rows, self.depth], [self.depth, self.columns]];
        let specs = [0, 1].map(|input| {
            let [height, width] = matrices[input];
            let [height, width] = if self.transposed[input] {
                [width, height]
            } else {
                [height, width]
            };
            Spec::new([self.batches[input], height, width], self.dtypes[input]).unwrap()
        });
        call(
            op::MatMul {
                transposed: self.transposed,
            },
            specs,
        )
    }

    fn check(&self, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
        let Self {
            rows,
            depth,
            columns,
            ..
        } = *self;
        let call = self.call();
        let a = operand(engine, rng, call.inputs[0])?;
        let b = operand(engine, rng, call.inputs[1])?;
        let gemm_result = run(&call, &[&a, &b])?;

        let projection = Projection::new(rng, columns);
        let a_values = values(&a);
        let b_values = values(&b);
        let mut expected = Vec::new();
        for matrix in 0..gemm_result.shape()[0] {
            let a = &a_values[matrix % self.batches[0] * rows * depth..][..rows * depth];
            let b = &b_values[matrix % self.batches[1] * depth * columns..][..depth * columns];
            let projected = times_vector(b, self.transposed[1], depth, &projection.0);
            expected.extend(times_vector(a, self.transposed[0], rows, &projected));
        }
        projection.check(&gemm_result, &expected, depth, "the product");

        let fused = self
            .epilogue
            .map(|epilogue| epilogue.check(rng, &call, [&a, &b], &gemm_result))
            .transpose()?;
        Ok([gemm_result].into_iter().chain(fused).collect())
    }
}

fn times_vector(matrix: &[f64], is_transposed: bool, rows: usize, vector: &[f64]) -> Vec<f64> {
    let mut result = vec![0.0; rows];
    if is_transposed {
        for (index, factor) in vector.iter().enumerate() {
            result
                .iter_mut()
                .zip(&matrix[index * rows..])
                .for_each(|(sum, value)| *sum += value * factor);
        }
    } else {
        for (index, sum) in result.iter_mut().enumerate() {
            *sum = dot(&matrix[index * vector.len()..], vector);
        }
    }
    result
}

fn cases(isa: Isa, rng: &mut Rng) -> Vec<Case> {
    let width = panel::width(isa);
    let odd_rows = 2 * TILE_ROWS + 1;
    let odd_columns = 2 * width + 3;
    // Each is [rows, depth, columns].
    let mut sizes = Vec::new();
    // Every remainder of a tile of rows, and of a panel.
    sizes.extend((1..=odd_rows).map(|rows| [rows, 9, odd_columns]));
    sizes.extend((1..=odd_columns).map(|columns| [odd_rows, 9, columns]));
    // Blocks of the depth, from no sum at all to a kernel's gradient over many rows.
    for depth in around(MAX_DEPTH)
        .into_iter()
        .chain([0, 1, 2 * MAX_DEPTH + 1, 20 * MAX_DEPTH + 7])
    {
        sizes.push([odd_rows, depth, odd_columns]);
    }
    // Blocks of columns, which are wider once there are more than a few rows.
    sizes.extend(around(BLOCK_FLOATS / 64).map(|columns| [odd_rows, 64, columns]));
    sizes.extend(around(FEW_ROWS).map(|rows| [rows, 32, 2 * BLOCK_FLOATS / 32 + 1]));
    // Flat results, which are shared out by columns.
    sizes.extend(around(FEW_ROWS).map(|rows| [rows, 100, 2 * FEW_ROWS + 1]));
    // Several chunks and bands of rows, with one block of the depth and with two.
    sizes.push([L2_FLOATS / 40 + 1, 40, odd_columns]);
    sizes.push([2 * BLOCK_FLOATS / 64 + odd_rows, MAX_DEPTH + 1, 64]);
    // A B that is beyond the cache, for too few rows to prefetch it and for enough.
    sizes.extend(
        [1, TILE_ROWS, 2 * TILE_ROWS, 41]
            .map(|rows| [rows, MAX_DEPTH + 5, L2_FLOATS / MAX_DEPTH + 1]),
    );
    sizes.push([odd_rows, MAX_DEPTH, L2_FLOATS / MAX_DEPTH]);
    // Results that cost more than their sums.
    sizes.push([FEW_ROWS + 1, 3, 8 * L2_FLOATS / FEW_ROWS]);
    sizes.extend([
        [L2_FLOATS + 1, 1, 1],
        [1, 1, L2_FLOATS + 1],
        [1, L2_FLOATS + 1, 1],
    ]);
    let mut plain: Vec<Case> = sizes.into_iter().map(Case::plain).collect();
    for batches in [[29, 29], [3, 3], [3, 1], [1, 3]] {
        plain.push(Case {
            batches,
            ..Case::plain([45, 40, odd_columns])
        });
    }
    plain.push(Case {
        batches: [1, 2],
        ..Case::plain([odd_rows, MAX_DEPTH + 1, BLOCK_FLOATS / MAX_DEPTH * 3])
    });

    let mut cases: Vec<Case> = plain
        .iter()
        .flat_map(|case| [*case, case.varied(rng)])
        .collect();
    let by_side = around(MIN_COPIED_SIDE).map(|side| [side, MAX_DEPTH + 1, side]);
    let by_depth = around(MIN_COPIED_FOR / 128).map(|depth| [MIN_COPIED_SIDE, depth, 128]);
    for case in by_side.into_iter().chain(by_depth).map(Case::plain) {
        cases.push(Case {
            transposed: [true, false],
            epilogue: Some(Epilogue::Bias),
            ..case
        });
    }
    for _ in 0..20 {
        let rows = rng.size(1, 2000);
        let depth = rng.size(1, (L2_FLOATS / rows).min(2000));
        let columns = rng.size(1, 2 * L2_FLOATS / rows.max(depth).max(100));
        cases.push(Case::plain([rows, depth, columns]).varied(rng));
    }
    cases
}

#[test]
fn matmuls_are_right_across_every_block_size() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_take_every_way_of_tiling() {
    assert_covers(cases, |case, machine, branches| {
        let matmul = MatMul::new(
            machine,
            &op::MatMul {
                transposed: case.transposed,
            },
            &case.call(),
            None,
        );
        let tiling = &matmul.tiling;
        branches.note("several workers", matmul.workers > 1);
        branches.note("several blocks of the depth", tiling.depth_blocks > 1);
        branches.note("several blocks of columns", tiling.column_blocks > 1);
        branches.note("several teams", tiling.teams > 1);
        branches.note("several parts", tiling.parts > 1);
        branches.note(
            "several chunks in a task",
            tiling.pieces(0).count() > tiling.depth_blocks,
        );
        branches.note("blocks for many rows", tiling.size.block_factor() == 2);
        branches.note("blocks for large results", tiling.size.block_factor() > 2);
        if !tiling.by_matrixmultiply {
            branches.note(
                "several bands in a chunk",
                tiling.band_rows < tiling.chunk_rows,
            );
            branches.note(
                "A is copied",
                matmul.formats[0].is_copied && !matmul.formats[0].is_bf16,
            );
            branches.note("prefetching", matmul.prefetches);
            branches.note("A is beyond the cache", matmul.exceeds_l2[0]);
            branches.note("B is beyond the cache", matmul.exceeds_l2[1]);
            branches.note("the results are beyond the cache", matmul.exceeds_l2[2]);
        }
    });
}

#[test]
fn the_largest_matmuls_are_right_on_both_sides_of_the_hand_over_to_matrixmultiply() {
    let below = Case::plain([LARGE_SIDE - 1, LARGE_SIDE, LARGE_SIDE]);
    let above = Case::plain([LARGE_SIDE; 3]);
    let mixed = Case {
        transposed: [true, true],
        dtypes: [DType::BF16, DType::F32],
        epilogue: Some(Epilogue::Bias),
        ..Case::plain([LARGE_SIDE + 1, LARGE_SIDE + 3, LARGE_SIDE + 5])
    };
    let machine = Machine::new(Isa::detect(), None);
    let is_narrow = machine.isa.lanes() < 16;
    let hands_over = |case: Case| {
        MatMul::new(
            &machine,
            &op::MatMul {
                transposed: case.transposed,
            },
            &case.call(),
            None,
        )
        .tiling
        .by_matrixmultiply
    };
    assert_eq!(
        [below, above, mixed].map(hands_over),
        [machine.isa == Isa::Portable, is_narrow, is_narrow]
    );
    // matrixmultiply picks its own instructions, so one set of ours is enough.
    let widest = isas().into_iter().max_by_key(|isa| isa.lanes()).unwrap();
    sweep(
        |isa, _| {
            if isa == widest {
                vec![below, above, mixed]
            } else {
                vec![]
            }
        },
        Case::check,
    );
}

#[test]
fn a_few_rows_times_a_large_matrix_agree_with_many_rows() {
    use super::few_rows::{MAX_ROWS, MIN_MATRIX_LEN};
    use crate::{DType, Plan, Variable, Workspace, testing};

    testing::on_every_machine(12, |engine, rng| {
        let depth = rng.pick(&[3, 33, 130, 577, 2100]);
        let columns = MIN_MATRIX_LEN.div_ceil(depth) + rng.below(20);
        let rows = 1 + rng.below(MAX_ROWS);
        let is_transposed = rng.flip();
        let has_epilogue = rng.flip();
        let shape = if is_transposed {
            [columns, depth]
        } else {
            [depth, columns]
        };
        let matrix = Variable::new(
            &rng.tensor(engine, &shape)
                .astype(rng.pick(&[DType::F32, DType::BF16]))?,
        )?;
        let layer = |x: &crate::Tensor| {
            let matrix = matrix.value()?.astype(DType::F32)?;
            let y = x.matmul(&if is_transposed {
                matrix.transpose()?
            } else {
                matrix
            })?;
            if has_epilogue {
                y.add(0.5)?.relu()
            } else {
                Ok(y)
            }
        };
        let many = rng.tensor(engine, &[MAX_ROWS + 1, depth]);
        let few = [many.slice(0, ..rows as isize)?];
        let mut plan = Plan::record(engine, &[few[0].spec()], |x| Ok(alloc::vec![layer(&x[0])?]))?;
        // The weights are read as they are stored.
        assert!(plan.workspace_bytes() < 4 * (depth * columns).max(16 * rows * columns + 1024));
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        let result = plan.run(&mut workspace, &few)?.get(0)?;
        let expected = testing::values(&layer(&many)?.slice(0, ..rows as isize)?);
        testing::assert_close(&result, &expected, 1e-4, (rows, shape));
        Ok(alloc::vec![result])
    });
}

#[test]
fn a_small_batch_times_a_large_matrix_is_right_at_the_edges_of_its_tiles_and_tasks() {
    use super::{SmallBatch, few_rows, small_batch::*};

    let cases = |isa: Isa, rng: &mut Rng| {
        let mut cases = Vec::new();
        let heights = [few_rows::MAX_ROWS + 1, MAX_ROWS]
            .into_iter()
            .chain(around(isa.lanes().max(6)));
        let widths = [
            TRANSPOSED_TASK_COLUMNS,
            2 * TRANSPOSED_TASK_COLUMNS + 1,
            MAX_TASK_COLUMNS,
            MAX_TASK_COLUMNS + 1,
            1361,
        ];
        for (rows, columns) in heights.zip(widths) {
            let least = L2_FLOATS
                .div_ceil(columns)
                .next_multiple_of(RUN_LEN.max(LINES_AT_ONCE));
            for (is_transposed, extra) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
                let case = Case {
                    transposed: [false, is_transposed],
                    epilogue: Some(rng.pick(&Epilogue::ALL)),
                    ..Case::plain([rows, least + extra, columns])
                };
                let op = op::MatMul {
                    transposed: case.transposed,
                };
                assert_eq!(
                    SmallBatch::suits(isa, &op, &case.call()),
                    isa != Isa::Portable,
                    "{case:?}"
                );
                cases.push(case);
            }
        }
        cases
    };
    sweep(cases, Case::check);
}

#[test]
fn a_row_has_the_same_bits_in_a_small_batch_as_in_a_large_one() {
    use super::small_batch::MAX_ROWS;

    on_every_machine(4, |engine, rng| {
        let [depth, columns] = [3 * MAX_DEPTH + rng.below(50), 140 + rng.below(20)];
        let many = rng.tensor(engine, &[MAX_ROWS + 1, depth]);
        let few = many.slice(0, ..rng.pick(&[5, 16, MAX_ROWS]) as isize)?;
        let mut results = Vec::new();
        for (is_transposed, shape) in [(false, [depth, columns]), (true, [columns, depth])] {
            let matrix = rng.tensor(engine, &shape);
            let times = |x: &Tensor| {
                engine.apply(
                    op::MatMul {
                        transposed: [false, is_transposed],
                    },
                    &[x, &matrix],
                )
            };
            let result = times(&few)?;
            assert!(times(&many)?.to_bytes()?.starts_with(&result.to_bytes()?));
            results.push(result);
        }
        Ok(results)
    });
}
