//! The recurrent kernels against the same cells in ordinary operations, across each limit on a
//! task.

use alloc::{vec, vec::Vec};

use super::{L2_FLOATS, PREFETCHED_SUMS, Recurrent, TASK_SEQUENCES};
use crate::{
    Engine, Tensor,
    backend::OpCall,
    cpu::{
        Isa,
        tests::{sweep::*, with_gradients},
    },
    dtype::DType,
    error::Result,
    op::{self, Cell},
    shape::Spec,
    testing::*,
};

#[derive(Clone, Copy, Debug)]
struct Case {
    cell: Cell,
    batch: usize,
    steps: usize,
    units: usize,
    has_first_state: bool,
    has_mask: bool,
}

impl Case {
    /// Of the projections, the kernel, the first state, the first cell and the bias.
    fn shapes(&self) -> [Vec<usize>; 5] {
        let Self {
            cell,
            batch,
            steps,
            units,
            has_first_state,
            ..
        } = *self;
        let optional =
            |is_there: bool, shape: &[usize]| if is_there { shape.to_vec() } else { vec![0] };
        [
            vec![batch, steps, cell.gates() * units],
            vec![units, cell.gates() * units],
            optional(has_first_state, &[batch, units]),
            optional(has_first_state && cell == Cell::Lstm, &[batch, units]),
            optional(cell == Cell::Gru, &[units]),
        ]
    }

    /// The states, and beside them an LSTM's cells.
    fn by_kernel(&self, inputs: &[Tensor], mask: &Tensor) -> Result<Tensor> {
        let operands = [
            &inputs[0], &inputs[1], &inputs[2], &inputs[3], mask, &inputs[4],
        ];
        let outputs = op::apply(mask.engine(), op::Recurrent(self.cell), &operands)?;
        Tensor::concatenate(&outputs[..if self.cell == Cell::Lstm { 2 } else { 1 }], 2)
    }

    /// The same by Keras's formulas, a step at a time.
    fn by_steps(&self, inputs: &[Tensor], mask: &Tensor) -> Result<Tensor> {
        let or_zeros = |first: &Tensor| match first.rank() {
            2 => Ok(first.clone()),
            _ => mask.engine().zeros([self.batch, self.units], DType::F32),
        };
        let units = self.units as isize;
        let gate = |sums: &Tensor, index: isize| sums.slice(1, index * units..(index + 1) * units);
        let mut state = or_zeros(&inputs[2])?;
        let mut cell = or_zeros(&inputs[3])?;
        let mut outputs = Vec::new();
        for step in 0..self.steps as isize {
            let projected = inputs[0].index(1, step)?;
            let recurrent = state.matmul(&inputs[1])?;
            let sums = projected.add(&recurrent)?;
            let sigmoid = |index| gate(&sums, index)?.sigmoid();
            let unless_masked = |new: Tensor, old: &Tensor| {
                if self.has_mask {
                    mask.slice(1, step..step + 1)?.select(new, old)
                } else {
                    Ok(new)
                }
            };
            let new_state = match self.cell {
                Cell::Simple => sums.tanh()?,
                Cell::Gru => {
                    let reset = sigmoid(1)?.mul(gate(&recurrent, 2)?.add(&inputs[4])?)?;
                    let candidate = gate(&projected, 2)?.add(reset)?.tanh()?;
                    sigmoid(0)?.mul(state.sub(&candidate)?)?.add(candidate)?
                }
                Cell::Lstm => {
                    let added = sigmoid(0)?.mul(gate(&sums, 2)?.tanh()?)?;
                    cell = unless_masked(sigmoid(1)?.mul(&cell)?.add(added)?, &cell)?;
                    sigmoid(3)?.mul(cell.tanh()?)?
                }
            };
            state = unless_masked(new_state, &state)?;
            outputs.push(match self.cell {
                Cell::Lstm => Tensor::concatenate(&[state.clone(), cell.clone()], 1)?,
                _ => state.clone(),
            });
        }
        Tensor::stack(&outputs, 1)
    }

    fn check(&self, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
        let mut inputs = self.shapes().map(|shape| rng.tensor(engine, &shape));
        // A larger kernel would make the recurrence chaotic, and amplify rounding.
        inputs[1] = inputs[1].div((self.units as f64).sqrt())?;
        let mask_shape = if self.has_mask {
            vec![self.batch, self.steps]
        } else {
            vec![0]
        };
        let mask = rng.tensor(engine, &mask_shape).greater(-0.5)?;
        let width = if self.cell == Cell::Lstm {
            2 * self.units
        } else {
            self.units
        };
        let upstream = rng.tensor(engine, &[self.batch, self.steps, width]);

        // Only the operands that are there have a gradient.
        let present: Vec<usize> = (0..inputs.len())
            .filter(|&input| inputs[input].shape() != [0])
            .collect();
        let varied: Vec<Tensor> = present.iter().map(|&input| inputs[input].clone()).collect();
        let with_absent = |varied: &[Tensor]| {
            let mut all = inputs.clone();
            present
                .iter()
                .zip(varied)
                .for_each(|(&input, value)| all[input] = value.clone());
            all
        };
        let results = with_gradients(&varied, &upstream, |varied| {
            self.by_kernel(&with_absent(varied), &mask)
        })?;
        let expected = with_gradients(&varied, &upstream, |varied| {
            self.by_steps(&with_absent(varied), &mask)
        })?;
        for (index, (result, expected)) in results.iter().zip(&expected).enumerate() {
            let expected = values(expected);
            let name = if index == 0 {
                "the states"
            } else {
                "a gradient"
            };
            assert_within(
                &values(result),
                &expected,
                1e-5 * largest(&expected).max(1.0),
                name,
            );
        }
        Ok(results)
    }
}

fn cases(isa: Isa, rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for cell in [Cell::Simple, Cell::Gru, Cell::Lstm] {
        // Each is [batch, steps, units].
        let mut sizes = vec![[0, 2, 3], [1, 1, 1], [3, 40, 5]];
        sizes.extend(around(isa.lanes()).map(|units| [7, 3, units]));
        sizes.extend(around(TASK_SEQUENCES).map(|batch| [batch, 3, 2 * isa.lanes() + 1]));
        // A kernel so large that the threads share one packed copy.
        sizes.push([5, 2, (L2_FLOATS / cell.gates()).isqrt() + 1]);
        // Enough sequences for several tasks on each thread, and to be prefetched.
        sizes.push([PREFETCHED_SUMS / (3 * 19 * cell.gates()) + 1, 3, 19]);
        sizes.extend((0..4).map(|_| [rng.size(1, 100), rng.size(1, 8), rng.size(1, 70)]));
        for [batch, steps, units] in sizes {
            cases.push(Case {
                cell,
                batch,
                steps,
                units,
                has_first_state: rng.flip(),
                has_mask: rng.flip(),
            });
        }
    }
    cases
}

#[test]
fn cells_and_their_gradients_are_right_across_tasks_and_kernel_sizes() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_take_every_way_of_sharing_work() {
    assert_covers(cases, |case, machine, branches| {
        // An operation with no results is never prepared.
        if case.batch == 0 {
            return;
        }
        let mut inputs = case
            .shapes()
            .map(|shape| Spec::new(shape, DType::F32).unwrap())
            .to_vec();
        inputs.insert(super::MASK, Spec::new([0], DType::Bool).unwrap());
        let call = OpCall {
            op: op::Recurrent(case.cell).into(),
            inputs,
            outputs: vec![],
            is_mixed_precision: false,
            is_in_place: false,
        };
        let forward = Recurrent::new(machine, case.cell, &call, false);
        let backward = Recurrent::new(machine, case.cell, &call, true);
        branches.note("several workers", forward.workers > 1);
        branches.note("several workers on a step", forward.step_workers > 1);
        branches.note(
            "several tasks for a worker",
            case.batch > forward.per_task * forward.workers,
        );
        branches.note(
            "a short last task",
            !case.batch.is_multiple_of(forward.per_task),
        );
        branches.note(
            "a shared kernel",
            forward.shares_kernel && forward.workers > 1,
        );
        branches.note(
            "a shared kernel going backwards",
            backward.shares_kernel && backward.workers > 1,
        );
        branches.note(
            "prefetching",
            case.batch * case.steps * forward.sums >= PREFETCHED_SUMS,
        );
    });
}
