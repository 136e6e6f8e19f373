//! Workers answer requests while the main thread retrains, and swap to each new model without a
//! pause in service.
//!
//! An engine stays on its thread, so each worker has its own, and a model crosses over as a
//! `Snapshot`.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::thread;

use nnscript_core::nn::Snapshot;
use nnscript_core::prelude::*;

const WORKERS: usize = 2;
const SWAPS: usize = 1000;
const CLOSED: usize = usize::MAX;

/// Only here to show that the whole process's heap stays flat.
#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

struct Service {
    latest: RwLock<Arc<Snapshot>>,
    /// How many times `latest` has been replaced, or [`CLOSED`].
    version: AtomicUsize,
    /// How many models the workers have taken up between them.
    adopted: AtomicUsize,
}

impl Service {
    /// Answers until the service closes. Gives the number of requests, and the last answer.
    fn work(&self) -> Result<(usize, f32), Error> {
        let engine = Engine::cpu();
        let mut requests = 0;
        let mut answer = [0.0];
        while let version @ ..CLOSED = self.version.load(SeqCst) {
            // The lock is let go before the slow part.
            let snapshot = self.latest.read().unwrap().clone();
            let mut predictor = snapshot.restore(&engine)?.predictor([1, 4])?;
            self.adopted.fetch_add(1, SeqCst);
            while self.version.load(SeqCst) == version {
                predictor.predict(&[0.5, 0.5, 0.5, 0.5], &mut answer)?;
                requests += 1;
                // A real worker would wait for its next request here.
                thread::yield_now();
            }
        }
        Ok((requests, answer[0]))
    }

    /// Learns a target that drifts from `sum(x)` to twice that. Gives the heap's size just before
    /// each swap.
    fn retrain(&self, model: &Model, has_failed: impl Fn() -> bool) -> Result<Vec<usize>, Error> {
        let mut heap = Vec::with_capacity(SWAPS);
        for version in 1..=SWAPS {
            let x = model.engine().random(
                [128, 4],
                Distribution::Uniform {
                    low: 0.0,
                    high: 1.0,
                },
            )?;
            let y = x.matmul(&model.engine().full(
                [4, 1],
                1.0 + version as f64 / SWAPS as f64,
                DType::F32,
            )?)?;
            model.fit(&x, &y, Fit::epochs(1))?;
            let snapshot = Arc::new(model.snapshot()?);

            self.await_rollout(version, &has_failed);
            heap.push(HEAP.allocated());
            *self.latest.write().unwrap() = snapshot;
            self.version.store(version, SeqCst);
        }
        Ok(heap)
    }

    fn await_rollout(&self, models: usize, has_failed: impl Fn() -> bool) {
        while self.adopted.load(SeqCst) < models * WORKERS && !has_failed() {
            thread::yield_now();
        }
    }
}

fn main() -> Result<(), Error> {
    let model = Model::sequential(&Engine::cpu(), [4])
        .add(Dense::new(16).activation(Relu))
        .add(Dense::new(1))
        .build()?;
    model.compile(Adam::new().learning_rate(0.01), Loss::MeanSquaredError, [])?;
    let latest = RwLock::new(Arc::new(model.snapshot()?));
    let service = Service {
        latest,
        version: AtomicUsize::new(0),
        adopted: AtomicUsize::new(0),
    };

    thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS)
            .map(|_| scope.spawn(|| service.work()))
            .collect();
        let heap = service.retrain(&model, || workers.iter().any(|worker| worker.is_finished()));
        service.version.store(CLOSED, SeqCst);
        for worker in workers {
            let (requests, answer) = worker.join().unwrap()?;
            println!(
                "a worker answered {requests} requests, the last with {answer:.2} where 4 is right"
            );
            assert!((answer - 4.0).abs() < 0.1);
        }
        let heap = heap?;
        let early = heap[9];
        let late = heap[SWAPS - 1];
        println!("the heap held {early} bytes at swap 10, and {late} at swap {SWAPS}");
        // The test harness has a thread of its own, which may allocate a little.
        assert!(late < early + SWAPS);
        Ok(())
    })
}

#[test]
fn it_runs() -> Result<(), Error> {
    main()
}
