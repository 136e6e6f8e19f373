//! Making a dataset's next batches on other threads while the model works on this one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use nnscript_nn::binding::Order;

/// Makes the batch at these positions of an order. It may give up once the flag is set.
type Make<T> = dyn Fn(Order, Range<usize>, &AtomicBool) -> T + Send + Sync;

/// At most `depth` batches are in the making or waiting, each on a thread of its own. What comes
/// out never depends on them: a batch that was not foreseen is made on the spot, as all are where
/// there are no threads.
pub(super) struct Ahead<T> {
    make: Arc<Make<T>>,
    depth: usize,
    jobs: VecDeque<Job<T>>,
}

struct Job<T> {
    batch: (Order, Range<usize>),
    is_unwanted: Arc<AtomicBool>,
    thread: JoinHandle<T>,
}

impl<T: Send + 'static> Ahead<T> {
    pub fn new(
        depth: usize,
        make: impl Fn(Order, Range<usize>, &AtomicBool) -> T + Send + Sync + 'static,
    ) -> Self {
        Self {
            make: Arc::new(make),
            depth,
            jobs: VecDeque::new(),
        }
    }

    pub fn take(&mut self, order: Order, positions: Range<usize>) -> T {
        if self
            .jobs
            .front()
            .is_some_and(|job| job.batch != (order, positions.clone()))
        {
            self.abandon();
        }
        let due = self.jobs.pop_front();
        let mut start = self
            .jobs
            .back()
            .map_or(positions.end, |job| job.batch.1.end);
        while self.jobs.len() < self.depth && start < order.samples() {
            let next = start..order.samples().min(start + positions.len());
            start = next.end;
            let Some(job) = self.start(order, next) else {
                break;
            };
            self.jobs.push_back(job);
        }
        match due {
            Some(job) => job
                .thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => (self.make)(order, positions, &AtomicBool::new(false)),
        }
    }

    fn start(&self, order: Order, positions: Range<usize>) -> Option<Job<T>> {
        let batch = (order, positions.clone());
        let is_unwanted = Arc::new(AtomicBool::new(false));
        let make = Arc::clone(&self.make);
        let flag = Arc::clone(&is_unwanted);
        let thread = thread::Builder::new()
            .name("decoder".into())
            .spawn(move || make(order, positions, &flag))
            .ok()?;
        Some(Job {
            batch,
            is_unwanted,
            thread,
        })
    }
}

impl<T> Ahead<T> {
    fn abandon(&mut self) {
        for job in self.jobs.iter() {
            job.is_unwanted.store(true, Relaxed);
        }
        for job in self.jobs.drain(..) {
            drop(job.thread.join());
        }
    }
}

impl<T> Drop for Ahead<T> {
    fn drop(&mut self) {
        self.abandon();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;
    use std::sync::Mutex;

    use nnscript_core::prelude::*;
    use nnscript_core::train::{Batch, Batching};

    use super::*;

    /// Only the engine makes one.
    fn order(samples: usize) -> Order {
        let engine = Engine::cpu();
        let seen = Rc::new(Cell::new(None));
        let empty = Batch::new(&[engine.zeros([0, 1], DType::F32).unwrap()], &[]);
        let keep = Rc::clone(&seen);
        let data = nnscript_nn::binding::data_from_loader(empty, samples, move |order, _| {
            keep.set(Some(order));
            Ok(Batch::default())
        });
        let model = Model::sequential(&engine, [1])
            .add(Dense::new(1))
            .build()
            .unwrap();
        model
            .predict_data(&data.unwrap(), Batching::default())
            .unwrap_err();
        seen.get().unwrap()
    }

    #[test]
    fn a_bounded_number_of_batches_is_made_ahead_on_other_threads_and_a_jump_gets_the_right_one() {
        let made = Arc::new(Mutex::new(Vec::new()));
        let order = order(25);
        let caller = thread::current().id();
        let log = Arc::clone(&made);
        let mut ahead = Ahead::new(2, move |_, positions: Range<usize>, _: &AtomicBool| {
            log.lock().unwrap().push(positions.start);
            (positions, thread::current().id() != caller)
        });
        for (positions, was_ahead) in [
            (0..2, false),
            (2..4, true),
            (20..22, false),
            (22..24, true),
            (24..25, true),
        ] {
            assert_eq!(ahead.take(order, positions.clone()), (positions, was_ahead));
        }
        drop(ahead);
        made.lock().unwrap().sort_unstable();
        assert_eq!(*made.lock().unwrap(), [0, 2, 4, 6, 20, 22, 24]);
    }
}
