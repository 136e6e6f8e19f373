//! The processor that kernels run on: its vector instructions, and the threads that the host lends.

use alloc::boxed::Box;
use core::{
    ops::Range,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::{Isa, denormals::Flushing};

/// Threads that a host lends to an [`Engine`](crate::Engine).
///
/// Jobs can be as short as ten microseconds, so waking has to be cheap. The engine splits the work
/// and balances it, and any thread that does not turn up is simply done without. During a broadcast
/// the engine is busy, and using its tensors or variables is an error.
///
/// ```
/// /// Correct, but far too slow to wake: a real host keeps its threads waiting.
/// struct Spawning(usize);
///
/// impl nnscript_engine::Threads for Spawning {
///     fn count(&self) -> usize {
///         self.0
///     }
///
///     fn broadcast(&self, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| {
///             (1..self.0).for_each(|index| drop(scope.spawn(move || work(index))));
///             work(0);
///         });
///     }
/// }
/// # let engine = nnscript_engine::Engine::cpu_with_threads(Spawning(2));
/// # assert_eq!(engine.ones([1 << 20], nnscript_engine::DType::F32)?.sum()?.item()?, 1048576.0);
/// # Ok::<(), nnscript_engine::Error>(())
/// ```
pub trait Threads {
    /// How many there are, the calling thread included.
    fn count(&self) -> usize;

    /// Calls `work(0)` on this thread and `work(index)` on any others below `count`, and returns
    /// once every call that started has ended.
    fn broadcast(&self, work: &(dyn Fn(usize) + Sync));

    /// [`broadcast`](Self::broadcast), for work that has a use for only the first `count` threads. A host with
    /// many cores does well to leave the others asleep.
    fn broadcast_to(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let _ = count;
        self.broadcast(work);
    }
}

/// The least work, in cycles, that is worth waking one more thread for.
pub(super) const MIN_CYCLES_PER_THREAD: usize = 8_000;

/// The most threads that are used, however many the host has.
const MAX_THREADS: usize = 1024;

/// A worker's share is split into several tasks only if each takes this many cycles.
const MIN_EXTRA_TASK_CYCLES: usize = 25 * MIN_CYCLES_PER_THREAD;

/// The most tasks that a worker's share is split into.
const MAX_TASKS_PER_WORKER: usize = 8;

/// How many queues a worker takes tasks from, its own included. With all of them, the cost of finishing a job
/// would grow as the square of the number of threads.
const MAX_QUEUES_VISITED: usize = 8;

pub(super) struct Machine {
    pub isa: Isa,
    threads: Option<Box<dyn Threads>>,
    shares: Box<[Share]>,
}

/// The tasks that one worker gets, each claimed as it is asked for.
pub(super) type Claims<'a> = &'a mut dyn Iterator<Item = usize>;

/// The queue of tasks that one worker starts on. It has a cache line to itself, to avoid false
/// sharing.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    /// Guards the worker's scratch against a host that calls the same index twice.
    taken: AtomicBool,
}

impl Machine {
    pub fn new(isa: Isa, threads: Option<Box<dyn Threads>>) -> Self {
        let count = threads
            .as_ref()
            .map_or(1, |threads| threads.count().clamp(1, MAX_THREADS));
        Self {
            isa,
            threads,
            shares: (0..count).map(|_| Share::default()).collect(),
        }
    }

    /// How many threads work of about this many cycles deserves.
    pub fn workers(&self, cycles: usize) -> usize {
        (cycles / MIN_CYCLES_PER_THREAD).clamp(1, self.shares.len())
    }

    /// Calls `task(index, worker)` once for each index below `tasks`, with `worker` below
    /// `workers`.
    ///
    /// # Safety
    /// Tasks may run at the same time, on other threads. Each call of `task` may write only memory
    /// that no other task uses, and the scratch of its `worker`.
    pub unsafe fn parallel(&self, workers: usize, tasks: usize, task: &dyn Fn(usize, usize)) {
        // SAFETY: each claimed index is passed to `task` once, and the caller guarantees that
        // different tasks and workers write different memory.
        unsafe {
            self.share(workers, tasks, &|claims, worker| {
                claims.for_each(|index| task(index, worker))
            })
        }
    }

    /// [`parallel`](Self::parallel), for workers that keep something from one task to the next.
    ///
    /// Each worker starts on its own range of tasks, so that it finds the same data in its cache
    /// from one kernel to the next. It then steals tasks from the others.
    ///
    /// # Safety
    /// `work` may run on several threads at once. Each call may write only memory that belongs to
    /// the tasks it claims, and the scratch of its worker.
    pub unsafe fn share(&self, workers: usize, tasks: usize, work: &dyn Fn(Claims, usize)) {
        struct Shared<'a>(&'a dyn Fn(Claims, usize));
        // SAFETY: the caller of `share` guarantees that concurrent calls write different memory.
        unsafe impl Sync for Shared<'_> {}
        impl Shared<'_> {
            fn call(&self, claims: Claims, worker: usize) {
                self.0(claims, worker)
            }
        }

        let workers = workers.min(tasks);
        let Some(threads) = self.threads.as_ref().filter(|_| workers >= 2) else {
            return work(&mut (0..tasks), 0);
        };
        let shares = &self.shares[..workers];
        let work = Shared(work);
        for (worker, share) in shares.iter().enumerate() {
            share
                .next
                .store(portion(tasks, workers, worker).start, Relaxed);
            share.taken.store(false, Relaxed);
        }
        let flushes = Flushing::is_on();
        let join = move |worker: usize| {
            if shares
                .get(worker)
                .is_none_or(|share| share.taken.swap(true, Relaxed))
            {
                return;
            }
            let _flushing = flushes.then(Flushing::begin);
            // The calling thread (worker 0) finishes whatever is left. So when there is one task
            // for each worker, the others need not look for work to steal.
            let owners = match worker {
                0 => workers,
                _ if tasks == workers => 1,
                _ => workers.min(MAX_QUEUES_VISITED),
            };
            let mut claims = (worker..workers)
                .chain(0..worker)
                .take(owners)
                .flat_map(|owner| {
                    let end = portion(tasks, workers, owner).end;
                    let next = &shares[owner].next;
                    // Reading first leaves an empty queue's cache line shared.
                    let claim = move || {
                        (owner == worker || next.load(Relaxed) < end)
                            .then(|| next.fetch_add(1, Relaxed))
                    };
                    core::iter::from_fn(claim).take_while(move |&index| index < end)
                });
            work.call(&mut claims, worker);
        };
        {
            // The host's own code expects IEEE arithmetic.
            let _suspended = flushes.then(Flushing::suspend);
            threads.broadcast_to(workers, &join);
        }
        join(0);
    }

    /// Calls `task` on ranges that together cover `0..len`, each starting on a multiple of `grain`.
    /// The ranges depend on the number of threads, so results must not depend on the ranges.
    ///
    /// # Safety
    /// `task` may run on several threads at once, and may write only memory that belongs to its
    /// range.
    pub unsafe fn split(
        &self,
        len: usize,
        grain: usize,
        cycles: usize,
        task: &dyn Fn(Range<usize>),
    ) {
        let workers = self.workers(cycles);
        let grains = len.div_ceil(grain);
        let tasks = balanced(workers, cycles).min(grains);
        let run = |index, _| {
            let Range { start, end } = portion(grains, tasks, index);
            task(start * grain..len.min(end * grain));
        };
        // SAFETY: the ranges are disjoint, and the caller guarantees that each writes only its own
        // part.
        unsafe { self.parallel(workers, tasks, &run) }
    }
}

/// How many tasks to make: a multiple of `workers`, and for long work several each, so that a fast
/// thread can steal from a slow one.
pub(super) fn balanced(workers: usize, cycles: usize) -> usize {
    if workers == 1 {
        1
    } else {
        workers * (cycles / workers / MIN_EXTRA_TASK_CYCLES).clamp(1, MAX_TASKS_PER_WORKER)
    }
}

/// Part `index` of `0..len` cut into `parts` nearly equal ones.
pub(super) fn portion(len: usize, parts: usize, index: usize) -> Range<usize> {
    if parts == 1 {
        return 0..len;
    }
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
