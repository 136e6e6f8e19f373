//! The threads that the CPU kernels borrow. Handing a job over costs one atomic store for each
//! worker, so that jobs of a few microseconds are still worth sharing.
//!
//! Each worker has a mailbox on a cache line of its own, so workers never contend with each other,
//! and those that a job does not need are left alone.
//!
//! ```text
//! IDLE --the caller offers a job--> OFFERED --the worker takes it--> RUNNING --it is done--> IDLE
//!                                      `--the caller finished first, and takes it back--> IDLE
//! ```

mod trials;

use std::cell::{Cell, OnceCell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nnscript_core::Threads;
use trials::Trials;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

// A mailbox's state is one of these in its low bits, and the job's number above them.
const IDLE: u64 = 0;
const OFFERED: u64 = 1;
const RUNNING: u64 = 2;
const QUIT: u64 = 3;
const STAGE: u64 = 3;
const NEXT_JOB: u64 = 4;

/// Longer than the gaps between the jobs of one training step.
const SPIN_FOR: Duration = Duration::from_micros(200);
const PARK_AFTER: Duration = Duration::from_millis(2);

/// While short jobs are better done alone, a worker takes only a job that is still on offer after this long.
const HOLD_BACK_FOR: Duration = Duration::from_micros(50);

/// A pool of threads for an engine. They start on first use and are joined when the pool is
/// dropped.
pub struct ThreadPool {
    count: usize,
    // Being cells, these also keep the pool from being `Sync`: there is one job at a time.
    job_number: Cell<u64>,
    trials: RefCell<Trials>,
    workers: OnceCell<Vec<Worker>>,
}

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    state: AtomicU64,
    /// Points at a [`Job`] on the stack of `broadcast_to`.
    job: AtomicPtr<()>,
    holds_back: AtomicBool,
    is_parked: AtomicBool,
    has_panicked: AtomicBool,
}

impl ThreadPool {
    /// A pool of `count` threads, the calling one included. Threads beyond the machine's cores
    /// would only take turns, so the pool stops there.
    pub fn new(count: usize) -> Self {
        Self::exactly(count.min(thread::available_parallelism().map_or(1, usize::from)))
    }

    /// A pool with one thread for each core.
    pub fn all_cores() -> Self {
        Self::new(usize::MAX)
    }

    fn exactly(count: usize) -> Self {
        Self {
            count: count.max(1),
            job_number: Cell::new(0),
            trials: RefCell::default(),
            workers: OnceCell::new(),
        }
    }

    fn spawn(&self) -> Vec<Worker> {
        // If the system refuses a thread, the others do its share.
        (1..self.count)
            .map_while(|index| {
                let mailbox = Arc::<Mailbox>::default();
                let own = Arc::clone(&mailbox);
                let thread = thread::Builder::new()
                    .name(format!("nnscript-{index}"))
                    .spawn(move || own.serve(index))
                    .ok()?;
                Some(Worker { mailbox, thread })
            })
            .collect()
    }
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, work: Job) {
        self.broadcast_to(self.count, work);
    }

    fn broadcast_to(&self, count: usize, work: Job) {
        if count.min(self.count) <= 1 {
            return work(0);
        }
        let workers = self.workers.get_or_init(|| self.spawn());
        let workers = &workers[..workers.len().min(count - 1)];
        self.job_number.update(|number| number + NEXT_JOB);
        let number = self.job_number.get();
        let is_alone = self.trials.borrow_mut().next_is_alone();

        let open = OpenJob { workers, number };
        for Worker { mailbox, .. } in workers {
            mailbox
                .job
                .store((&raw const work).cast_mut().cast(), Relaxed);
            mailbox.holds_back.store(is_alone, Relaxed);
            mailbox.state.store(number | OFFERED, Release);
        }
        // Either a worker that is about to park sees the offer, or this sees that it is parked.
        fence(SeqCst);
        for worker in workers {
            if worker.mailbox.is_parked.load(Relaxed) {
                worker.thread.thread().unpark();
            }
        }
        work(0);
        drop(open);

        if workers
            .iter()
            .any(|worker| worker.mailbox.has_panicked.load(Relaxed))
        {
            for worker in workers {
                worker.mailbox.has_panicked.store(false, Relaxed);
            }
            panic!("a worker thread panicked");
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        for Worker { mailbox, thread } in self.workers.take().unwrap_or_default() {
            mailbox.state.store(QUIT, SeqCst);
            thread.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to pass on.
            let _ = thread.join();
        }
    }
}

/// Takes back the offers that are left and waits for the workers that are running, even if the
/// caller's own share panics.
struct OpenJob<'a> {
    workers: &'a [Worker],
    number: u64,
}

impl Drop for OpenJob<'_> {
    fn drop(&mut self) {
        let offered = self.number | OFFERED;
        let idle = self.number | IDLE;
        for Worker { mailbox, .. } in self.workers {
            if mailbox.state.load(Relaxed) == offered {
                // If this fails, the worker has just taken the job.
                let _ = mailbox
                    .state
                    .compare_exchange(offered, idle, Relaxed, Relaxed);
            }
            wait_until(|| mailbox.state.load(Acquire) == idle, thread::yield_now);
        }
    }
}

impl Mailbox {
    fn serve(&self, index: usize) {
        let mut number = 0;
        loop {
            // Any new job ends the wait, even one that was taken back: more are likely to follow it.
            let has_news = || self.state.load(SeqCst) != number | IDLE;
            wait_until(has_news, || {
                self.is_parked.store(true, SeqCst);
                if !has_news() {
                    thread::park();
                }
                self.is_parked.store(false, Relaxed);
            });
            let state = self.state.load(Relaxed);
            if state == QUIT {
                return;
            }
            number = state & !STAGE;
            if self.holds_back.load(Relaxed) {
                // It does not watch the mailbox meanwhile, which leaves that in the caller's cache.
                let started = Instant::now();
                wait_until(|| started.elapsed() >= HOLD_BACK_FOR, thread::yield_now);
            } else {
                fetch_frames(self.job.load(Relaxed));
            }
            let taken =
                self.state
                    .compare_exchange(number | OFFERED, number | RUNNING, Acquire, Relaxed);
            if taken.is_ok() {
                // SAFETY: `broadcast_to` stored the pointer before it offered the job that this thread
                // has taken, and it cannot return or unwind until the mailbox is idle again, below.
                let work = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| work(index))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                self.state.store(number | IDLE, Release);
            }
        }
    }
}

/// A job reaches its operands through a chain of references into the frames of its callers. Asking
/// for those all at once spares a trip to the caller's cache for each link.
fn fetch_frames(_job: *const ()) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..16 {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_job.wrapping_byte_add(64 * line).cast()) };
    }
}

/// Spins, then yields, then calls `rest`, until `ready`.
fn wait_until(ready: impl Fn() -> bool, rest: impl Fn()) {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN_FOR => {}
            waited if waited < PARK_AFTER => thread::yield_now(),
            _ => rest(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_is_finished_when_broadcast_returns() {
        for count in [1, 2, 8] {
            let pool = ThreadPool::exactly(count);
            for _ in 0..2000 {
                let next = AtomicUsize::new(0);
                let sum = AtomicUsize::new(0);
                pool.broadcast(&|index| {
                    assert!(index < count);
                    while let task @ ..50 = next.fetch_add(1, Relaxed) {
                        sum.fetch_add(task, Relaxed);
                    }
                });
                assert_eq!(sum.into_inner(), (0..50).sum::<usize>());
            }
        }
    }

    #[test]
    fn parked_workers_wake_and_each_enters_once() {
        let pool = ThreadPool::exactly(4);
        for _ in 0..3 {
            let everyone = Barrier::new(4);
            let seen = AtomicUsize::new(0);
            pool.broadcast(&|index| {
                seen.fetch_add(1 << (4 * index), Relaxed);
                everyone.wait();
            });
            assert_eq!(seen.into_inner(), 0x1111);
            let workers = pool.workers.get().unwrap();
            while !workers
                .iter()
                .all(|worker| worker.mailbox.is_parked.load(SeqCst))
            {
                thread::sleep(PARK_AFTER);
            }
        }
    }

    #[test]
    fn a_worker_that_holds_back_still_joins_a_job_that_lasts() {
        let pool = ThreadPool::exactly(2);
        let holds_back = || {
            pool.workers.get().unwrap()[0]
                .mailbox
                .holds_back
                .load(Relaxed)
        };
        pool.broadcast(&|_| {});
        // Short jobs soon lead to a trial of working alone.
        while !holds_back() {
            pool.broadcast(&|_| {});
        }
        let both = Barrier::new(2);
        pool.broadcast(&|_| {
            both.wait();
        });
        assert!(holds_back());
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller_and_the_pool_lives_on() {
        let pool = ThreadPool::exactly(2);
        for (culprit, should_fail) in [(0, true), (1, true), (2, false)] {
            let both = Barrier::new(2);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                pool.broadcast(&|index| {
                    both.wait();
                    assert_ne!(index, culprit);
                });
            }));
            assert_eq!(outcome.is_err(), should_fail);
        }
    }

    #[test]
    fn threads_start_on_first_use_and_end_with_the_pool() {
        let pool = ThreadPool::exactly(3);
        assert!(pool.workers.get().is_none());
        pool.broadcast(&|_| {});
        let mailbox = Arc::clone(&pool.workers.get().unwrap()[1].mailbox);
        assert_eq!(Arc::strong_count(&mailbox), 3);
        drop(pool);
        assert_eq!(Arc::strong_count(&mailbox), 1);
    }

    #[test]
    fn workers_that_a_job_does_not_need_never_hear_of_it() {
        let pool = ThreadPool::exactly(6);
        let wanted = Barrier::new(3);
        pool.broadcast_to(3, &|_| {
            wanted.wait();
        });
        let workers = pool.workers.get().unwrap();
        let has_heard = workers
            .iter()
            .map(|worker| worker.mailbox.state.load(SeqCst) != IDLE);
        assert_eq!(Vec::from_iter(has_heard), [true, true, false, false, false]);
    }
}
