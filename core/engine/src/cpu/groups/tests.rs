//! Training steps whose launches are grouped, against the same steps run eagerly.

use alloc::{format, rc::Rc, string::String, vec, vec::Vec};
use core::cell::RefCell;

use crate::{
    DType, Engine, Plan, Reduction, Tensor, Variable, Workspace,
    budget::{self, PlanOptions, plan_with},
    cpu::{
        Isa, L2_FLOATS,
        matmul::both_gradients::{SPAN_BLOCKS, TASK_ROWS},
    },
    device::{Observation, Scope},
    error::{Error, Result},
    ext::{EngineExt, TensorExt},
    host::observe,
    testing::*,
};

/// The samples that batches are drawn from.
const SAMPLES: usize = 150;

#[derive(Clone, Debug)]
struct Case {
    batch: usize,
    widths: Vec<usize>,
    is_adam: bool,
    is_shuffled: bool,
    /// Whether hidden layers are centred over the batch and scaled by rows, which ends a level or continues one.
    is_normalized: bool,
}

impl Case {
    fn plain(batch: usize, widths: &[usize]) -> Self {
        Self {
            batch,
            widths: widths.to_vec(),
            is_adam: true,
            is_shuffled: true,
            is_normalized: false,
        }
    }

    fn varied(self, rng: &mut Rng) -> Self {
        Self {
            is_adam: rng.flip(),
            is_shuffled: rng.flip(),
            is_normalized: rng.flip(),
            ..self
        }
    }

    /// The samples, their labels, an order for them, and the first of the batch in that order.
    fn inputs(&self, engine: &Engine, rng: &mut Rng) -> Result<[Tensor; 4]> {
        let classes = self.widths[self.widths.len() - 1];
        Ok([
            rng.tensor(engine, &[SAMPLES, self.widths[0]]),
            engine.tensor_from_fn([SAMPLES], DType::I32, |_| rng.below(classes) as f64)?,
            engine.tensor_from_fn([SAMPLES], DType::I32, |_| rng.below(SAMPLES) as f64)?,
            engine
                .scalar(rng.below(SAMPLES - self.batch) as f64)?
                .astype(DType::I32)?,
        ])
    }
}

/// A network of dense layers, with its optimizer's state and a metric.
struct Network {
    case: Case,
    /// A scale for the inputs, so that every kernel has inputs with a gradient. Then each layer's kernel and bias.
    weights: Vec<Variable>,
    moments: Vec<[Variable; 2]>,
    rate: Variable,
    hits: Variable,
}

impl Network {
    fn new(engine: &Engine, case: &Case) -> Result<Self> {
        let mut rng = Rng::new(1);
        let mut weights = vec![Variable::new(&rng.tensor(engine, &case.widths[..1]))?];
        for shape in case.widths.windows(2) {
            let scale = 1.0 / libm::sqrt(shape[0] as f64);
            weights.push(Variable::new(&rng.tensor(engine, shape).mul(scale)?)?);
            weights.push(Variable::new(&rng.tensor(engine, &shape[1..]))?);
        }
        // Not zeros, since a plan flushes denormals and an eager update does not.
        let moments = weights.iter().map(|weight| {
            let start = engine.ones(weight.shape(), DType::F32)?.mul(1e-3)?;
            Ok([Variable::new(&start)?, Variable::new(&start)?])
        });
        Ok(Self {
            case: case.clone(),
            moments: moments.collect::<Result<_>>()?,
            weights,
            rate: Variable::new(&engine.scalar(0.01)?)?,
            hits: Variable::new(&engine.scalar(0.0)?)?,
        })
    }

    fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let mut x = x.mul(self.weights[0].value()?)?;
        for (index, layer) in self.weights[1..].chunks(2).enumerate() {
            if index > 0 {
                x = x.relu()?;
            }
            if index > 0 && self.case.is_normalized {
                x = x.sub(x.reduce(Reduction::Mean, [0], true)?)?;
                x = x.mul(x.reduce(Reduction::Mean, [1], true)?.add(1.0)?)?;
            }
            x = x.matmul(&layer[0].value()?)?.add(layer[1].value()?)?;
        }
        Ok(x)
    }

    /// Gives the loss.
    fn step(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let batch_of = |whole: &Tensor| {
            if self.case.is_shuffled {
                whole.take(&inputs[2].rows_at(&inputs[3], self.case.batch)?, 0)
            } else {
                whole.rows_at(&inputs[3], self.case.batch)
            }
        };
        let (x, labels) = (batch_of(&inputs[0])?, batch_of(&inputs[1])?);
        let (loss, gradients) = x.engine().value_and_grad(&self.weights, || {
            // Mixed precision applies only inside a named scope.
            let scope = Scope {
                name: Some("layers".into()),
                ..Scope::default()
            };
            let logits = x.engine().within(scope, || self.logits(&x))?;
            let losses = logits.sparse_softmax_cross_entropy(&labels)?;
            let hits = logits.softmax(1)?.argmax(1)?.equal(&labels)?;
            self.hits
                .assign(&hits.astype(DType::F32)?.sum()?.add(self.hits.value()?)?)?;
            losses.mean()
        })?;
        for ((weight, moments), gradient) in self.weights.iter().zip(&self.moments).zip(gradients) {
            let average = |index: usize, new: &Tensor, share: f64| {
                let old = moments[index].value()?;
                let average = new.sub(&old)?.mul(share)?.add(&old)?;
                moments[index].assign(&average).map(|()| average)
            };
            let mut change = average(0, &gradient, 0.1)?.mul(self.rate.value()?)?;
            if self.case.is_adam {
                let velocity = average(1, &gradient.square()?, 0.001)?;
                change = change.div(velocity.sqrt()?.add(1e-7)?)?;
            }
            weight.assign(&weight.value()?.sub(change)?)?;
        }
        Ok(vec![loss])
    }

    fn plan(&self, inputs: &[Tensor]) -> Result<Plan> {
        let specs = Vec::from_iter(inputs.iter().map(Tensor::spec));
        Plan::record(inputs[0].engine(), &specs, |inputs| self.step(inputs))
    }

    fn state(&self) -> Result<Vec<Tensor>> {
        let variables = self.weights.iter().chain(self.moments.iter().flatten());
        variables.chain([&self.hits]).map(Variable::value).collect()
    }
}

/// Checks that two planned steps have the bits of two eager ones, and gives the state that they end in.
fn check(engine: &Engine, rng: &mut Rng, case: &Case) -> Result<Vec<Tensor>> {
    let (eager, planned) = (Network::new(engine, case)?, Network::new(engine, case)?);
    let mut plan = planned.plan(&case.inputs(engine, rng)?)?;
    let mut workspace = Workspace::new(engine, plan.workspace_bytes())?;
    for _ in 0..2 {
        let inputs = case.inputs(engine, rng)?;
        let loss = plan.run(&mut workspace, &inputs)?.get(0)?.item()?;
        assert!(loss.is_finite(), "{case:?}");
        assert_eq!(loss, eager.step(&inputs)?[0].item()?, "{case:?}");
    }
    for (index, (planned, eager)) in planned.state()?.iter().zip(eager.state()?).enumerate() {
        assert_close(planned, &values(&eager), 0.0, (case, index));
    }
    planned.state()
}

fn plan_of(engine: &Engine, case: &Case) -> Result<Plan> {
    Network::new(engine, case)?.plan(&case.inputs(engine, &mut Rng::new(0))?)
}

fn steps_in(plan: &Plan) -> usize {
    let text = format!("{plan:?}");
    let count = text.split(['(', ' ']).nth(1);
    count
        .and_then(|count| count.parse().ok())
        .expect("a plan shows its steps")
}

#[test]
fn stages_give_the_bits_of_eager_execution() {
    on_every_machine(60, |engine, rng| {
        let widths = [
            rng.pick(&[24, 96, 101, 240, 400]),
            rng.pick(&[32, 50, 96, 120]),
            rng.pick(&[17, 32, 64]),
            rng.pick(&[2, 6, 20]),
        ];
        let batch = rng.pick(&[15, 16, 25, 40, 47, 64, 100]);
        let case = Case::plain(batch, &widths).varied(rng);
        check(engine, rng, &case)
    });
}

#[test]
fn adam_overlaps_its_matmul_at_every_depth() -> Result<()> {
    let batches = [17, 24, 31, 64, 65, 140];
    for (isa, batch) in isas()
        .into_iter()
        .flat_map(|isa| batches.map(|batch| (isa, batch)))
    {
        let engine = guarded(isa, 2);
        let case = Case::plain(batch, &[208, 64, 96, 5]);
        let inputs = case.inputs(&engine, &mut Rng::new(0))?;
        let network = Network::new(&engine, &case)?;
        let specs = inputs.each_ref().map(Tensor::spec);
        let [.., adams] = fast_paths::taken(&engine, &specs, |inputs| network.step(inputs))?;
        assert_eq!(adams, network.weights.len());
        check(&engine, &mut Rng::new(1), &case)?;
    }
    Ok(())
}

#[test]
fn mixed_precision_has_the_same_bits_in_stages() -> Result<()> {
    let mut rng = Rng::new(0);
    for isa in isas().into_iter().chain([Isa::detect()]) {
        let case = Case {
            is_adam: rng.flip(),
            ..Case::plain(rng.pick(&[47, 64]), &[131, 96, 70, 6])
        };
        let train = |threads: usize, mixed_precision: bool| {
            let engine = guarded(isa, threads);
            let network = Network::new(&engine, &case)?;
            let inputs = case.inputs(&engine, &mut Rng::new(1))?;
            let options = PlanOptions {
                mixed_precision,
                most_bytes: None,
            };
            let specs = inputs.each_ref().map(Tensor::spec);
            let mut plan = plan_with(&engine, &specs, options, |inputs| network.step(inputs))?;
            plan.run(
                &mut Workspace::new(&engine, plan.workspace_bytes())?,
                &inputs,
            )?;
            let state = Vec::from_iter(network.state()?.iter().map(values));
            Ok::<_, Error>((steps_in(&plan), state))
        };
        let (alone, together) = (train(1, true)?, train(3, true)?);
        assert!(together.0 < alone.0, "{case:?} has no stage on {isa:?}");
        assert!(together.1 == alone.1, "{case:?} on {isa:?}");
        assert!(alone.1 != train(1, false)?.1, "nothing was rounded");
    }
    Ok(())
}

#[test]
fn a_small_network_trains_in_two_stages() -> Result<()> {
    let case = Case::plain(64, &[256, 128, 64, 6]);
    let [alone, together] = [1, 2].map(|threads| plan_of(&guarded(Isa::detect(), threads), &case));
    assert!(steps_in(&alone?) > 20);
    // Before them come the two launches of the mean's gradient.
    assert_eq!(steps_in(&together?), 2 + 2);
    Ok(())
}

#[test]
fn a_bad_index_or_label_in_any_lane_is_reported_and_changes_nothing() -> Result<()> {
    let case = Case::plain(64, &[256, 128, 64, 6]);
    let engine = guarded(Isa::detect(), 4);
    let network = Network::new(&engine, &case)?;
    let mut inputs = case.inputs(&engine, &mut Rng::new(0))?;
    inputs[3] = engine.zeros([], DType::I32)?;
    let mut plan = network.plan(&inputs)?;
    let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
    let state = || Ok::<_, Error>(Vec::from_iter(network.state()?.iter().map(values)));
    let before = state()?;
    let mut run = |bad_indices: &[usize], bad_labels: &[usize]| {
        // A bad value tells where it is.
        let spoil = |bad: &[usize], position: usize, good: usize| match bad.contains(&position) {
            true => 1000.0 + position as f64,
            false => good as f64,
        };
        inputs[1] = engine.tensor_from_fn([SAMPLES], DType::I32, |at| spoil(bad_labels, at, 0))?;
        inputs[2] =
            engine.tensor_from_fn([SAMPLES], DType::I32, |at| spoil(bad_indices, at, at))?;
        plan.run(&mut workspace, &inputs).map(drop)
    };
    let faults: [(&[usize], &[usize], &str); 5] = [
        (&[3], &[], "1003"),
        (&[], &[63], "1063"),
        (&[20, 50], &[], "1020"),
        (&[], &[20, 50], "1020"),
        (&[60], &[1], "1060"),
    ];
    for (indices, labels, first) in faults {
        let error = run(indices, labels).expect_err("a value is bad");
        assert!(format!("{error}").contains(first), "{error}");
        assert!(state()? == before, "{error}");
    }
    run(&[], &[])?;
    assert!(state()? != before);
    Ok(())
}

#[test]
fn a_budget_that_stages_would_exceed_is_met_without_them() -> Result<()> {
    let case = Case::plain(128, &[128, 128, 128, 128, 6]);
    let engine = guarded(Isa::detect(), 2);
    let staged = plan_of(&engine, &case)?;
    let network = Network::new(&engine, &case)?;
    let specs = case
        .inputs(&engine, &mut Rng::new(0))?
        .map(|input| input.spec());
    let options = PlanOptions {
        most_bytes: Some(staged.workspace_bytes() - 1),
        ..PlanOptions::default()
    };
    let smaller = plan_with(&engine, &specs, options, |inputs| network.step(inputs))?;
    assert!(smaller.workspace_bytes() < staged.workspace_bytes());
    assert!(!budget::recomputes(&smaller));
    assert_eq!(
        steps_in(&smaller),
        steps_in(&plan_of(&guarded(Isa::detect(), 1), &case)?)
    );
    Ok(())
}

#[test]
fn both_gradients_give_the_bits_of_eager_execution() {
    on_every_machine(12, |engine, rng| {
        // Several tasks, or several spans, and edges that fill no tile.
        let long = rng.pick(&[TASK_ROWS, 2 * TASK_ROWS, SPAN_BLOCKS * 320]) + rng.below(40);
        let mut widths = [long, L2_FLOATS / long + 1 + rng.below(40)];
        widths.rotate_left(rng.below(2));
        let batch = rng.pick(&[5, 8, 9, 16, 17, 25, 32]);
        let case = Case::plain(batch, &[widths[0], widths[1], 3]).varied(rng);
        check(engine, rng, &case)
    });
}

#[test]
fn both_gradients_are_one_kernel_while_the_batch_is_small() -> Result<()> {
    for (isa, batch) in isas()
        .into_iter()
        .flat_map(|isa| [4, 5, 32, 33].map(|batch| (isa, batch)))
    {
        let engine = guarded(isa, 1);
        let seen = Rc::new(RefCell::new(Vec::<String>::new()));
        let kernels = seen.clone();
        let observer = move |observation: Observation| {
            if let Observation::Finished(label) = observation {
                kernels.borrow_mut().push(label.operation.clone());
            }
        };
        observe(&engine, Some(Rc::new(observer)));
        let case = Case::plain(batch, &[400, 400]);
        let inputs = case.inputs(&engine, &mut Rng::new(0))?;
        let mut plan = Network::new(&engine, &case)?.plan(&inputs)?;
        plan.run(
            &mut Workspace::new(&engine, plan.workspace_bytes())?,
            &inputs,
        )?;
        let is_joined = seen
            .borrow()
            .iter()
            .any(|kernel| kernel.matches("MatMul").count() == 2);
        assert_eq!(
            is_joined,
            isa != Isa::Portable && (5..=32).contains(&batch),
            "{batch} on {isa:?}"
        );
    }
    Ok(())
}
