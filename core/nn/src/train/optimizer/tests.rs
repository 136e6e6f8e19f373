//! How the optimizers' arithmetic fuses with the rest of a training step.

use alloc::{vec, vec::Vec};

use nnscript_engine::testing::{fast_paths::*, *};

use super::{Adam, AdamW, Optimizer, OptimizerState};
use crate::{DType, Plan, Result, Spec, Tensor, Variable, Workspace};

/// Trains two dense layers, the first with a ReLU.
fn step(x: &Tensor, weights: &[Variable], optimizer: &OptimizerState) -> Result<Vec<Tensor>> {
    let dense = |x: &Tensor, first: usize| {
        x.matmul(&weights[first].value()?)? + weights[first + 1].value()?
    };
    let (loss, gradients) = x.engine().value_and_grad(weights, || {
        dense(&dense(x, 0)?.relu()?, 2)?.square()?.mean()
    })?;
    optimizer
        .update(weights.iter().zip(&gradients))
        .map(|()| vec![loss])
}

#[test]
fn a_training_step_takes_each_fast_path_and_has_the_bits_of_eager_operations() {
    check_steps(24, |rng| {
        (
            rng.pick(&[2, 13, 64]),
            [(); 3].map(|()| rng.pick(&[MIN_BIAS_LEN, 21, 75, 200])),
        )
    });
}

#[test]
fn the_fast_paths_keep_those_bits_when_weights_or_activations_outgrow_the_cache() {
    let hidden = 401;
    check_steps(1, |_| {
        (
            2 * TILE_ROWS + 1,
            [L2_FLOATS / hidden + 1, hidden, MIN_BIAS_LEN],
        )
    });
    check_steps(1, |_| (L2_FLOATS / hidden + 1, [5, hidden, MIN_BIAS_LEN]));
}

/// `sizes` gives the rows of the batch, and the widths of the input and of both layers.
fn check_steps(cases: u64, sizes: impl Fn(&mut Rng) -> (usize, [usize; 3])) {
    on_every_machine(cases, |engine, rng| {
        let (rows, [features, hidden, outputs]) = sizes(rng);
        let optimizer: Optimizer = if rng.flip() {
            Adam::new().into()
        } else {
            AdamW::new().into()
        };
        let shapes: [&[usize]; 4] = [
            &[features, hidden],
            &[hidden],
            &[hidden, outputs],
            &[outputs],
        ];
        let x = [rng.tensor(engine, &[rows, features])];
        let initial = shapes.map(|shape| rng.tensor(engine, shape));
        let [eager, planned] = [(); 2].map(|()| {
            let weights = initial
                .each_ref()
                .map(|value| Variable::new(value).unwrap());
            (optimizer.build(engine, &weights).unwrap(), weights)
        });
        let planned_step = |x: &[Tensor]| step(&x[0], &planned.1, &planned.0);

        // The second bias is fused with the loss.
        assert_eq!(taken(engine, &[x[0].spec()], planned_step)?, [1, 1, 4]);

        let mut plan = Plan::record(engine, &[x[0].spec()], planned_step)?;
        let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
        for run in 0..3 {
            plan.run(&mut workspace, &x)?;
            step(&x[0], &eager.1, &eager.0)?;
            for (planned, eager) in planned.1.iter().zip(&eager.1) {
                assert_close(
                    &planned.value()?,
                    &values(&eager.value()?),
                    0.0,
                    (run, &optimizer, planned),
                );
            }
        }
        planned.1.iter().map(Variable::value).collect()
    });
}

#[test]
fn adam_is_folded_into_the_matmul_so_that_a_large_gradient_is_never_whole() -> Result<()> {
    let engine = engine();
    let weights =
        [(); 3].map(|()| Variable::zeros(&engine, Spec::new([1000, 1000], DType::F32).unwrap()));
    let optimizer = Optimizer::from(Adam::new()).build(&engine, &weights)?;
    let plan = Plan::record(&engine, &[Spec::new([8, 1000], DType::F32)?], |x| {
        let forward = || {
            weights
                .iter()
                .try_fold(x[0].clone(), |x, weight| x.matmul(&weight.value()?)?.relu())?
                .mean()
        };
        optimizer
            .apply(&engine.value_and_grad(&weights, forward)?.1)
            .map(|()| vec![])
    })?;
    assert!(plan.workspace_bytes() < 1_000_000, "{plan:?}");
    assert_eq!(engine.memory().peak_bytes, 0, "recording allocates nothing");
    Ok(())
}
