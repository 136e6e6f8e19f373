//! The threads that the CPU kernels borrow. Handing a job over costs one atomic store, so that jobs
//! of a few microseconds are still worth sharing.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nnscript_core::Threads;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

// The state word, from the low bits up: workers inside the job, two flags, and the job's number.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const QUIT: u64 = 1 << 17;
const JOB_SHIFT: u32 = 18;

/// Longer than the gaps between the jobs of one training step.
const SPIN_FOR: Duration = Duration::from_micros(200);
const PARK_AFTER: Duration = Duration::from_millis(2);

/// A pool of threads for an engine. They start on first use and are joined when the pool is
/// dropped.
pub struct ThreadPool {
    count: usize,
    shared: Arc<Shared>,
    // Being a cell, this also keeps the pool from being `Sync`: there is one job at a time.
    workers: OnceCell<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Shared {
    state: AtomicU64,
    /// Points at a [`Job`] on the stack of `broadcast`.
    job: AtomicPtr<()>,
    parked: AtomicUsize,
    panicked: AtomicBool,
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
            count: count.clamp(1, INSIDE as usize),
            shared: Arc::default(),
            workers: OnceCell::new(),
        }
    }

    fn spawn(&self) -> Vec<JoinHandle<()>> {
        // If the system refuses a thread, the others do its share.
        (1..self.count)
            .map_while(|index| {
                let shared = Arc::clone(&self.shared);
                thread::Builder::new()
                    .name(format!("nnscript-{index}"))
                    .spawn(move || shared.serve(index))
                    .ok()
            })
            .collect()
    }
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, work: Job) {
        if self.count == 1 {
            return work(0);
        }
        let workers = self.workers.get_or_init(|| self.spawn());
        let shared = &*self.shared;
        shared
            .job
            .store((&raw const work).cast_mut().cast(), Relaxed);
        let open = OpenJob(shared);
        shared.state.fetch_add((1 << JOB_SHIFT) | OPEN, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            for worker in workers.iter() {
                worker.thread().unpark();
            }
        }
        work(0);
        drop(open);
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a worker thread panicked");
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.state.fetch_or(QUIT, SeqCst);
        for worker in self.workers.take().unwrap_or_default() {
            worker.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

/// Closes the job and waits for those inside it, even if the caller's own share panics.
struct OpenJob<'a>(&'a Shared);

impl Drop for OpenJob<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(!OPEN, Relaxed);
        wait_until(
            || self.0.state.load(Acquire) & INSIDE == 0,
            thread::yield_now,
        );
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut last_job = 0;
        loop {
            // Any new job ends the wait, even one that has closed: more are likely to follow it.
            let has_news = || {
                let state = self.state.load(SeqCst);
                state >> JOB_SHIFT != last_job || state & QUIT != 0
            };
            wait_until(has_news, || {
                self.parked.fetch_add(1, SeqCst);
                if !has_news() {
                    thread::park();
                }
                self.parked.fetch_sub(1, SeqCst);
            });
            fetch_frames(self.job.load(Relaxed));
            let entered = self
                .state
                .fetch_update(Acquire, Relaxed, |s| (s & OPEN != 0).then_some(s + 1));
            let (Ok(state) | Err(state)) = entered;
            last_job = state >> JOB_SHIFT;
            if entered.is_ok() {
                // SAFETY: `broadcast` stored the pointer before it opened the job that this thread
                // has entered, and it cannot return or unwind until this thread has left, below.
                let work = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| work(index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
            } else if state & QUIT != 0 {
                return;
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
            while pool.shared.parked.load(SeqCst) < 3 {
                thread::sleep(PARK_AFTER);
            }
        }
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
        let shared = Arc::clone(&pool.shared);
        assert_eq!(Arc::strong_count(&shared), 2);
        pool.broadcast(&|_| {});
        assert_eq!(Arc::strong_count(&shared), 4);
        drop(pool);
        assert_eq!(Arc::strong_count(&shared), 1);
    }
}
