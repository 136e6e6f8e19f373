//! Safe code cannot corrupt memory, whatever it does in the places where the engine calls its host.

use std::cell::RefCell;
use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use nnscript_core::{ErrorKind, Plan, Ranks, Result, Threads, Workspace, prelude::*};

/// Threads and ranks that run a closure, once, in the middle of an operation.
#[derive(Clone, Default)]
struct Meddler(Rc<RefCell<Option<Meddling>>>);

type Meddling = Box<dyn FnOnce()>;

impl Meddler {
    fn next(&self, meddling: impl FnOnce() + 'static) {
        self.0.replace(Some(Box::new(meddling)));
    }

    fn meddle(&self) {
        if let Some(meddling) = self.0.take() {
            meddling();
        }
    }

    fn has_meddled(&self) -> bool {
        self.0.borrow().is_none()
    }
}

impl Threads for Meddler {
    fn count(&self) -> usize {
        2
    }

    fn broadcast(&self, work: &(dyn Fn(usize) + Sync)) {
        self.meddle();
        work(0);
    }
}

impl Ranks for Meddler {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let are_gradients = values.len() > 1000;
        if are_gradients {
            self.meddle();
        }
        values.iter_mut().for_each(|value| *value *= 2.0);
        Ok(())
    }
}

/// A meddling that tries each way to reach the engine's memory, and expects each to be refused.
fn every_use(variable: &Variable) -> Result<impl FnOnce() + use<>> {
    let variable = variable.clone();
    let engine = variable.engine().clone();
    let like = engine.ones(variable.shape(), DType::F32)?;
    let mut plan = Plan::record(&engine, &[], |_| variable.assign(&like).map(|()| vec![]))?;
    let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
    Ok(move || {
        let attempts = [
            variable.value().map(drop),
            variable.assign(&like),
            like.matmul(&like).map(drop),
            like.to_vec::<f32>().map(drop),
            engine.tensor([1], &[1f32]).map(drop),
            plan.run(&mut workspace, &[]).map(drop),
        ];
        for attempt in attempts {
            let error = attempt.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Argument);
            assert!(error.to_string().contains("while it is running"), "{error}");
        }
    })
}

fn run_once(engine: &Engine, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut plan = Plan::record(engine, &[], |_| body().map(|()| vec![]))?;
    plan.run(&mut Workspace::new(engine, plan.workspace_bytes())?, &[])
        .map(drop)
}

#[track_caller]
fn assert_all(tensor: &Tensor, expected: f32) {
    assert!(
        tensor
            .to_vec::<f32>()
            .unwrap()
            .iter()
            .all(|&value| value == expected),
        "{tensor:?}"
    );
}

#[test]
fn threads_cannot_use_the_engine_during_a_plan_or_a_single_operation() -> Result<()> {
    let meddler = Meddler::default();
    let engine = Engine::cpu_with_threads(meddler.clone());
    let x = engine.ones([128, 128], DType::F32)?;
    let w = Variable::new(&x)?;

    meddler.next(every_use(&w)?);
    run_once(&engine, || {
        w.assign(&w.value()?.add(x.matmul(&w.value()?)?.mean()?)?)
    })?;
    assert!(meddler.has_meddled());
    assert_all(&w.value()?, 129.0);

    meddler.next(every_use(&w)?);
    assert_all(&x.matmul(&x)?, 128.0);
    assert!(meddler.has_meddled());
    Ok(())
}

#[test]
fn ranks_cannot_use_the_engine_during_a_step() -> Result<()> {
    let train = |meddles: bool| {
        let meddler = Meddler::default();
        let engine = Engine::cpu();
        engine.set_ranks(Some(Rc::new(meddler.clone())));
        let model = Model::sequential(&engine, [128])
            .add(Dense::new(128))
            .build()?;
        model.compile(Sgd::new(), Loss::MeanSquaredError, [])?;
        let x = engine.ones([8, 128], DType::F32)?;
        if meddles {
            meddler.next(every_use(&model.weights()[0])?);
        }
        model.fit(&x, &x, Fit::epochs(1))?;
        assert!(meddler.has_meddled());
        model.weights()[0].value()?.to_vec::<f32>()
    };
    assert_eq!(train(true)?, train(false)?);
    Ok(())
}

#[test]
fn the_engine_works_again_after_its_threads_panic() -> Result<()> {
    let meddler = Meddler::default();
    let x = Engine::cpu_with_threads(meddler.clone()).ones([128, 128], DType::F32)?;
    meddler.next(|| panic!("the host's own fault"));
    assert!(catch_unwind(AssertUnwindSafe(|| x.matmul(&x))).is_err());
    assert!(black_box(1e-40f32) * 2.0 > 0.0);
    assert_eq!(x.engine().memory().tensors, 1);
    assert_all(&x.matmul(&x)?, 128.0);
    Ok(())
}

#[test]
fn the_hosts_code_never_runs_with_denormals_flushed() -> Result<()> {
    let meddler = Meddler::default();
    let x = Engine::cpu_with_threads(meddler.clone()).ones([128, 128], DType::F32)?;
    meddler.next(|| assert_ne!((black_box(1e-40f32) * black_box(1.0)).to_bits(), 0));
    x.matmul(&x)?;
    assert!(meddler.has_meddled());
    Ok(())
}

/// As a target network is made.
fn deferred_copy(source: &Variable) -> Variable {
    let original = source.clone();
    Variable::deferred(source.engine(), source.spec(), move |_| original.value())
}

#[test]
fn a_deferred_copy_keeps_its_values_when_a_plan_assigns_the_original() -> Result<()> {
    let engine = Engine::cpu();
    let first = engine.tensor_from_fn([64, 64], DType::F32, |at| (at % 7 + at / 64) as f64)?;
    let functions: [fn(&Tensor) -> Result<Tensor>; 3] =
        [|x| x.add(1.0), |x| x.flip(0), |x| x.matmul(x)];
    for function in functions {
        for reads_original_first in [true, false] {
            let original = Variable::new(&first)?;
            let copy = deferred_copy(&original);
            run_once(&engine, || {
                if reads_original_first {
                    original.value()?;
                }
                original.assign(&function(&copy.value()?)?)
            })?;
            assert_eq!(original.value()?.to_bytes()?, function(&first)?.to_bytes()?);
            assert_eq!(copy.value()?.to_bytes()?, first.to_bytes()?);
        }
    }
    Ok(())
}

#[test]
fn a_plan_can_assign_both_a_variable_and_its_deferred_copy() -> Result<()> {
    let engine = Engine::cpu();
    let original = Variable::new(&engine.ones([4], DType::F32)?)?;
    let copy = deferred_copy(&original);
    run_once(&engine, || {
        original.assign(&original.value()?.add(1.0)?)?;
        copy.assign(&copy.value()?.add(10.0)?)
    })?;
    assert_all(&original.value()?, 2.0);
    assert_all(&copy.value()?, 11.0);
    Ok(())
}

#[test]
fn a_tensor_that_a_deferred_variable_reads_never_changes() -> Result<()> {
    let engine = Engine::cpu();
    let counter = Variable::new(&engine.ones([4], DType::F32)?)?;
    let kept = Rc::new(RefCell::new(None));
    let zeros = Variable::deferred(&engine, counter.spec(), {
        let counter = counter.clone();
        let kept = kept.clone();
        move |_| kept.borrow_mut().insert(counter.value()?).mul(0.0)
    });
    run_once(&engine, || {
        counter.assign(&counter.value()?.add(zeros.value()?)?.add(10.0)?)
    })?;
    assert_all(&kept.take().unwrap(), 1.0);
    assert_all(&counter.value()?, 11.0);
    Ok(())
}
