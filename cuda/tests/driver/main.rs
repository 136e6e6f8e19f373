//! What only the stand-in can show: the driver's own counts, and a device that is small or that
//! fails.

mod generated;
mod interpreter;

use std::ffi::{CString, c_char, c_long};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;
use nnscript_core::prelude::*;

use nnscript_core::{ErrorKind, Result};

const MB: usize = 1_000_000;
const FAULT_RECORDS_BYTES: usize = 80;

/// The stand-in, for one test at a time.
struct StandIn(MutexGuard<'static, Library>);

impl StandIn {
    fn with_memory(bytes: usize) -> Self {
        // SAFETY: it is the library that the crate loads anyway.
        static LIBRARY: LazyLock<Mutex<Library>> =
            LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap().into());
        let stand_in = Self(LIBRARY.lock().unwrap_or_else(PoisonError::into_inner));
        stand_in.call::<usize, ()>("stand_in_set_memory", bytes);
        stand_in
    }

    fn call<A, R>(&self, name: &str, argument: A) -> R {
        // SAFETY: the callers give the types that driver.cpp has.
        let function = unsafe { self.0.get::<extern "C" fn(A) -> R>(name) };
        function.expect("this driver is not the stand-in")(argument)
    }

    fn count(&self, name: &str) -> usize {
        let name = CString::new(name).unwrap();
        self.call::<*const c_char, c_long>("stand_in_count", name.as_ptr()) as usize
    }

    fn held(&self) -> [usize; 3] {
        ["bytes", "host bytes", "objects"].map(|name| self.count(name))
    }

    /// What `body` adds to each count.
    fn during<const N: usize>(&self, names: [&str; N], body: impl FnOnce()) -> [usize; N] {
        let before = names.map(|name| self.count(name));
        body();
        std::array::from_fn(|i| self.count(names[i]) - before[i])
    }

    /// Runs `body` with one request for memory failing, if it makes more than `successes`.
    fn failing_after<T>(&self, successes: c_long, body: impl FnOnce() -> T) -> Option<T> {
        self.call::<c_long, c_long>("stand_in_fail_after", successes);
        let result = body();
        (self.call::<c_long, c_long>("stand_in_fail_after", -1) < 0).then_some(result)
    }
}

fn open() -> Engine {
    nnscript_cuda::open(0).unwrap().engine
}

fn network(engine: &Engine, features: usize, hidden: usize) -> Result<Model> {
    let layers = Model::sequential(engine, [features])
        .add(Dense::new(hidden).activation(Relu))
        .add(Dropout::new(0.1));
    let model = layers.add(Dense::new(3).activation(Softmax)).build()?;
    model
        .compile(
            Adam::new(),
            Loss::SparseCategoricalCrossentropy,
            [Metric::Accuracy],
        )
        .map(|()| model)
}

fn data(engine: &Engine, rows: usize, features: usize) -> Result<(Tensor, Tensor)> {
    let x = engine.random(
        [rows, features],
        Distribution::Uniform {
            low: -1.0,
            high: 1.0,
        },
    )?;
    Ok((
        x,
        engine.random([rows], Distribution::Integers { low: 0, high: 3 })?,
    ))
}

#[test]
fn a_dropped_model_gives_back_its_memory_and_a_dropped_engine_everything() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let (x, y) = data(&engine, 40, 6)?;
    let round =
        || network(&engine, 6, 8)?.fit(&x, &y, Fit::epochs(2).batch_size(8).validation_split(0.2));
    let _ = round()?;
    let settled = driver.held();
    for _ in 0..3 {
        round()?;
        assert_eq!(driver.held(), settled);
    }
    assert_eq!(settled[0], FAULT_RECORDS_BYTES + engine.memory().bytes);
    drop((x, y, engine));
    assert_eq!(driver.held(), [0; 3]);
    Ok(())
}

#[test]
fn a_step_is_one_launch_of_a_graph_and_is_not_waited_for() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let model = network(&engine, 6, 8)?;
    let (x, y) = data(&engine, 400, 6)?;
    let fit = |steps| {
        let options = Fit::epochs(1).batch_size(4).steps_per_epoch(steps);
        driver.during(
            ["graph launches", "graphs built", "launches", "waits"],
            || drop(model.fit(&x, &y, options).unwrap()),
        )
    };
    let [_, few, many] = [1, 20, 84].map(fit);
    assert_eq!([many[0], many[1], many[2]], [83, 1, few[2]]);
    // Every sixteenth step looks for a loss that is not finite: the stream, the note of faults, the
    // flag.
    assert_eq!(many[3] - few[3], 4 * 3);
    Ok(())
}

#[test]
fn a_generators_batches_update_the_graph_in_place() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let batches = [data(&engine, 4, 6)?, data(&engine, 4, 6)?];
    let model = network(&engine, 6, 8)?;
    let generator = Data::generator(Some(10), move |step| Ok(batches[step % 2].clone()))?;
    let fit = || drop(model.fit_data(&generator, Fit::epochs(1)).unwrap());
    let [launched, built, updated] =
        driver.during(["graph launches", "graphs built", "nodes updated"], fit);
    assert!(
        (launched, built) == (9, 1) && updated >= 8,
        "{launched} {built} {updated}"
    );
    Ok(())
}

#[test]
fn engines_on_two_devices_take_turns_on_one_thread() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engines = [open(), nnscript_cuda::open(1)?.engine];
    let [a, b] = engines
        .each_ref()
        .map(|engine| engine.ones([100], DType::F32).unwrap());
    let sums = [a.sum()?, b.add(1.0)?.sum()?];
    assert_eq!([sums[0].item()?, sums[1].item()?], [100.0, 200.0]);
    drop((engines, a, b, sums));
    assert_eq!(driver.held(), [0; 3]);
    Ok(())
}

#[test]
fn after_a_model_that_is_too_large_a_smaller_one_trains() -> Result<()> {
    let driver = StandIn::with_memory(5 * MB);
    let engine = open();
    let (x, y) = data(&engine, 8, 600)?;
    let error = network(&engine, 600, 1000)?
        .fit(&x, &y, Fit::epochs(1))
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.message().contains("on the device"),
        "{error}"
    );
    assert!(
        network(&engine, 600, 300)?
            .fit(&x, &y, Fit::epochs(1))?
            .last("loss")
            .is_some_and(f64::is_finite)
    );
    assert_eq!(
        (engine.memory().tensors, driver.count("host bytes")),
        (2, 0)
    );
    Ok(())
}

#[test]
fn hoarded_tensors_run_out_of_memory_and_do_not_spill_to_the_host() {
    let driver = StandIn::with_memory(5 * MB);
    let engine = open();
    let mut hoard = Vec::new();
    let error =
        std::iter::repeat_with(|| engine.ones([500_000], DType::U8).map(|one| hoard.push(one)))
            .find_map(Result::err);
    assert!(
        error.is_some_and(|error| error.kind() == ErrorKind::OutOfMemory
            && error.message().contains("4.5 MB in use"))
    );
    assert_eq!((hoard.len(), driver.count("host bytes")), (9, 0));
}

#[test]
fn no_more_of_the_host_is_pinned_than_stays_free() -> Result<()> {
    let driver = StandIn::with_memory(MB);
    let engine = open();
    nnscript_engine::host::probe_heap_with(&engine, || Some(10 * MB));
    let refusal = |bytes| engine.ones([bytes], DType::U8).unwrap_err().kind();
    assert_eq!(refusal(5 * MB + 1), ErrorKind::OutOfMemory);
    let _held = engine.ones([5 * MB], DType::U8)?;
    assert_eq!(
        (refusal(3 * MB), driver.count("host bytes")),
        (ErrorKind::OutOfMemory, 5 * MB)
    );
    Ok(())
}

#[test]
fn data_that_does_not_fit_is_streamed_from_the_host_to_the_same_bits() {
    // The data takes 4.8 MB, and the model with its optimizer 1.4 MB.
    let [roomy, tight, tiny] = [100 * MB, 5_500_000, 3 * MB].map(|bytes| {
        let driver = StandIn::with_memory(bytes);
        let engine = open();
        let run = || {
            let model = network(&engine, 600, 200)?;
            let (x, y) = data(&engine, 2000, 600)?;
            let at_first = driver.count("host bytes");
            model.fit(&x, &y, Fit::epochs(1).batch_size(8).steps_per_epoch(4))?;
            let bits = [
                model.predict(&x.slice(0, 1990..)?)?.to_bytes()?,
                x.to_bytes()?,
            ];
            Ok::<_, Error>(([at_first, driver.count("host bytes")], bits))
        };
        let outcome = run().unwrap();
        drop(engine);
        assert_eq!(driver.held(), [0; 3]);
        outcome
    });
    assert_eq!(
        [roomy.0, tight.0, tiny.0],
        [[0, 0], [0, 4_800_000], [4_800_000; 2]]
    );
    assert!(roomy.1 == tight.1 && roomy.1 == tiny.1);
}

#[test]
fn a_variable_that_began_on_the_host_comes_to_the_device_for_a_plan() -> Result<()> {
    let driver = StandIn::with_memory(3 * MB);
    let engine = open();
    let model = network(&engine, 600, 200)?;
    let (x, y) = data(&engine, 8, 600)?;
    let blocker = engine.ones([2_700_000], DType::U8)?;
    let before = model.weights()[0].value()?.to_bytes()?;
    assert_eq!(driver.count("host bytes"), before.len());
    drop(blocker);
    model.evaluate(&x, &y)?;
    assert!(driver.count("host bytes") == 0 && model.weights()[0].value()?.to_bytes()? == before);
    Ok(())
}

#[test]
fn any_request_for_memory_can_fail_and_leave_nothing_behind() {
    let driver = StandIn::with_memory(100 * MB);
    let use_model = |model: &Model, (x, y): &(Tensor, Tensor)| {
        model.fit(x, y, Fit::epochs(2).batch_size(4).validation_split(0.25))?;
        model.predict(x)?.sum()?.item()
    };
    for successes in 0.. {
        let mut opened = None;
        let mut built = None;
        let outcome = driver.failing_after(successes, || {
            let engine = opened.insert(nnscript_cuda::open(0)?.engine);
            let (model, rows) = built.insert((network(engine, 3, 4)?, data(engine, 8, 3)?));
            use_model(model, rows)
        });
        if let Some((model, rows)) = built.take() {
            assert!(
                (use_model(&model, &rows).unwrap() - 8.0).abs() < 1e-4,
                "after request {successes} failed"
            );
        }
        assert_eq!(opened.take().map_or(0, |engine| engine.memory().tensors), 0);
        assert_eq!(driver.held(), [0; 3], "after request {successes} failed");
        match outcome {
            // A refusal is tried again if the pool had something to give back.
            Some(Ok(sum)) => assert!((sum - 8.0).abs() < 1e-4, "request {successes}"),
            Some(Err(error)) => {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "request {successes}")
            }
            None => return assert!(successes > 50, "only {successes} requests were made"),
        }
    }
}

#[test]
fn eager_operations_neither_wait_nor_allocate_and_the_pool_is_bounded() -> Result<()> {
    let driver = StandIn::with_memory(64 * MB);
    let engine = open();
    let step = || {
        let x = engine.tensor([8, 8], &[0.5f32; 64])?;
        x.matmul(&x)?.add(1.0)?.tanh()?.sum()
    };
    step()?;
    let repeat = || (0..100).for_each(|_| drop(step().unwrap()));
    assert_eq!(driver.during(["waits", "allocations"], repeat), [0, 0]);

    for len in 1..400 {
        engine.ones([100 * len], DType::F32)?;
        assert!(driver.count("bytes") <= FAULT_RECORDS_BYTES + MB);
    }
    Ok(())
}

#[test]
fn a_step_of_a_perceptron_has_few_launches_and_some_run_side_by_side() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let layers = Model::sequential(&engine, [256])
        .add(Dense::new(128).activation(Relu))
        .add(Dense::new(64).activation(Relu));
    let model = layers.add(Dense::new(6).activation(Softmax)).build()?;
    model.compile(
        Adam::new(),
        Loss::CategoricalCrossentropy,
        [Metric::Accuracy],
    )?;
    let (x, labels) = data(&engine, 640, 256)?;
    let y = labels.one_hot(6)?;
    let fit = |steps| {
        let options = Fit::epochs(1).batch_size(64).steps_per_epoch(steps);
        driver.during(["kernels", "nodes beside the last"], || {
            drop(model.fit(&x, &y, options).unwrap())
        })
    };
    let [_, two, three] = [1, 2, 3].map(fit);
    assert!(three[0] - two[0] <= 16 && three[1] > 0, "{two:?} {three:?}");
    Ok(())
}

#[test]
fn a_bad_id_is_reported_from_the_first_batch_that_has_one() -> Result<()> {
    let _driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let model = Model::sequential(&engine, [1])
        .add(nnscript_core::nn::Embedding::new(5, 2))
        .build()?;
    let embed = |ids: &[Tensor]| Ok(vec![model.apply(&ids[0])?.square()?]);
    let mut ids = engine.tensor([3, 1], &[0, 0, 7])?;
    let mut plan = nnscript_core::Plan::record(&engine, &[ids.spec()], embed)?;
    let mut workspace = nnscript_core::Workspace::new(&engine, plan.workspace_bytes())?;
    plan.run(&mut workspace, &[ids])?;
    // The pool gives this the same address.
    ids = engine.tensor([3, 1], &[9, 0, 0])?;
    let error = plan
        .run(&mut workspace, &[ids])?
        .get(0)
        .and_then(|output| output.to_bytes())
        .unwrap_err();
    assert!(
        error.message().contains('7') && !error.message().contains('9'),
        "{error}"
    );
    Ok(())
}
