//! What the tests of this crate and of those above it share: seeded data, comparisons, and engines
//! that catch stray memory accesses. It needs the feature `testing`.

pub mod fast_paths;

use alloc::{boxed::Box, format, rc::Rc, string::String, vec, vec::Vec};
use core::{cell::Cell, time::Duration};
use std::{
    io::Write,
    sync::{LazyLock, mpsc},
};

pub use crate::cpu::Isa;
use crate::{
    backend::{ALIGNMENT, Address, Backend, Dataflow, Grouping, Kernel, Work},
    cpu::{Cpu, Threads},
    dtype::DType,
    error::Result,
    op::{Op, mix},
    tensor::{Engine, Tensor},
};

/// Seeded choices and data.
pub struct Rng {
    seed: u64,
    count: u64,
}

impl Rng {
    /// The sequence that belongs to `seed`.
    pub fn new(seed: u64) -> Self {
        Self { seed, count: 0 }
    }

    /// A number from 0 up to, but not including, `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.count += 1;
        (mix(self.seed, self.count) % limit as u64) as usize
    }

    /// One of the choices.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From `low` to `high`, both included, with each order of magnitude as likely as any other.
    pub fn size(&mut self, low: usize, high: usize) -> usize {
        let share = self.below(1 << 20) as f64 / f64::from(1 << 20);
        let ratio = (high + 1) as f64 / low as f64;
        (low as f64 * libm::pow(ratio, share)) as usize
    }

    /// Yes or no.
    pub fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    /// Uniform between -1 and 1.
    pub fn values(&mut self, count: usize) -> Vec<f64> {
        (0..count)
            .map(|_| self.below(1 << 20) as f64 / f64::from(1 << 19) - 1.0)
            .collect()
    }

    /// A `float32` tensor of [`values`](Self::values).
    pub fn tensor(&mut self, engine: &Engine, shape: &[usize]) -> Tensor {
        tensor(engine, shape, &self.values(shape.iter().product()))
    }
}

/// A `float32` tensor.
pub fn tensor(engine: &Engine, shape: &[usize], values: &[f64]) -> Tensor {
    engine
        .tensor_from_fn(shape, DType::F32, |i| values[i])
        .unwrap()
}

/// The elements of a tensor.
pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_f64_vec().unwrap()
}

/// Each value is within `tolerance` of the expected one, relatively where that is above one.
#[track_caller]
pub fn assert_close(
    actual: &Tensor,
    expected: &[f64],
    tolerance: f64,
    what: impl core::fmt::Debug,
) {
    let actual = values(actual);
    assert_eq!(actual.len(), expected.len(), "{what:?}");
    for (i, (&a, &e)) in actual.iter().zip(expected).enumerate() {
        let close = a == e
            || (a.is_nan() && e.is_nan())
            || (e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0));
        assert!(close, "{what:?}: element {i} is {a}, not {e}");
    }
}

/// The CPU with every buffer born full of NaN, between guards that are checked when it is freed.
struct Guarded(Cpu, Refusal);

/// The allocations that succeed before one is refused.
pub type Refusal = Rc<Cell<Option<usize>>>;

/// Valgrind sees stray reads too, but only if the buffers are bare, and it has time for fewer
/// cases.
static UNDER_VALGRIND: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NNSCRIPT_VALGRIND").is_some());

fn guard_bytes() -> usize {
    if *UNDER_VALGRIND { 0 } else { 4 * ALIGNMENT }
}

// SAFETY: it hands out aligned parts of the CPU's allocations, and runs the CPU's kernels.
unsafe impl Backend for Guarded {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        if self
            .1
            .replace(self.1.get().and_then(|left| left.checked_sub(1)))
            == Some(0)
        {
            return None;
        }
        let start = self.0.allocate(bytes + 2 * guard_bytes())?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0xff, bytes + 2 * guard_bytes()) };
        Some(start.wrapping_add(guard_bytes()))
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        // SAFETY: `allocate` put a guard on each side.
        unsafe {
            for guard in [address.sub(guard_bytes()), address.add(bytes)] {
                let intact = core::slice::from_raw_parts(guard, guard_bytes())
                    .iter()
                    .all(|&byte| byte == 0xff);
                assert!(
                    intact || std::thread::panicking(),
                    "a kernel wrote outside a buffer of {bytes} bytes"
                );
            }
            self.0
                .free(address.sub(guard_bytes()), bytes + 2 * guard_bytes());
        }
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the CPU needs what the caller guarantees, and a guarded buffer is inside one of
        // its own.
        unsafe { self.0.upload(from, to) }
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the CPU needs what the caller guarantees, and a guarded buffer is inside one of
        // its own.
        unsafe { self.0.download(from, to) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the CPU needs what the caller guarantees, and a guarded buffer is inside one of
        // its own.
        unsafe { self.0.copy(from, to, bytes) }
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        self.0.prepare(work)
    }

    fn group(&self, launches: &[Dataflow]) -> Grouping {
        self.0.group(launches)
    }
}

/// This many threads, spawned for each operation.
pub struct Spawning(pub usize);

impl Threads for Spawning {
    fn count(&self) -> usize {
        self.0
    }

    /// The caller comes late, so that the other workers and their scratch really get used.
    fn broadcast(&self, work: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            (1..self.0).for_each(|index| drop(scope.spawn(move || work(index))))
        });
        work(0);
    }
}

/// An engine whose buffers start full of NaN, between guards.
pub fn guarded(isa: Isa, threads: usize) -> Engine {
    Engine::new(Box::new(Guarded(
        Cpu::new(isa, Some(Box::new(Spawning(threads)))),
        Refusal::default(),
    )))
}

/// An [`engine`] that can be told to refuse an allocation.
pub fn refusing_engine() -> (Engine, Refusal) {
    let refusal = Refusal::default();
    (
        Engine::new(Box::new(Guarded(
            Cpu::new(Isa::detect(), None),
            refusal.clone(),
        ))),
        refusal,
    )
}

/// A [`guarded`] engine with one thread and the best instructions.
pub fn engine() -> Engine {
    guarded(Isa::detect(), 1)
}

/// The instructions that an emulator is there to test. It has time for no others, and for fewer
/// cases.
static EMULATED: LazyLock<Option<String>> =
    LazyLock::new(|| std::env::var("NNSCRIPT_EMULATED").ok());

/// Whether the tests run under Valgrind or an emulator, which have time for only a tenth of the
/// cases.
pub fn is_slow() -> bool {
    *UNDER_VALGRIND || EMULATED.is_some()
}

/// Every set of instructions that this machine can run.
pub fn isas() -> Vec<Isa> {
    if let Some(name) = &*EMULATED {
        assert_eq!(
            &format!("{:?}", Isa::detect()),
            name,
            "other instructions were detected"
        );
        return vec![Isa::detect()];
    }
    // Pairs of `bfloat16` round the operands, so they have tests of their own.
    let best = match Isa::detect() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 => Isa::Avx512,
        other => other,
    };
    let mut isas = vec![Isa::Portable, best];
    #[cfg(test)]
    isas.splice(..0, [Isa::Wide, Isa::Narrow]);
    #[cfg(target_arch = "x86_64")]
    isas.extend((best == Isa::Avx512).then_some(Isa::Avx2));
    isas.dedup();
    isas
}

/// Runs one case of a test, and names it if it panics or hangs.
///
/// A thread cannot be stopped, so a hang ends the whole process. The limit is two minutes, or
/// `NNSCRIPT_TIME_LIMIT` seconds.
pub fn with_time_limit<R>(name: &str, case: impl FnOnce() -> R) -> R {
    let setting = std::env::var("NNSCRIPT_TIME_LIMIT");
    let seconds = setting.map_or(120, |seconds| {
        seconds.parse().expect("the time limit is in whole seconds")
    });
    let test = String::from(std::thread::current().name().unwrap_or("a test"));
    let (finished, waiting) = mpsc::channel::<()>();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || {
            if waiting.recv_timeout(Duration::from_secs(seconds))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                // What `eprintln!` writes is captured, and would be lost with the process.
                let _ = writeln!(
                    std::io::stderr(),
                    "{test} did not finish within {seconds} s: {name}"
                );
                std::process::exit(1);
            }
        });
        let outcome = std::panic::catch_unwind(core::panic::AssertUnwindSafe(case));
        drop(finished);
        outcome
    });
    outcome.unwrap_or_else(|_| panic!("the case that failed is {name}"))
}

/// Runs `cases` seeded cases on each set of instructions, with one thread and with several. The
/// tensors that a case returns must have the same bits at both thread counts.
pub fn on_every_machine(cases: u64, case: impl Fn(&Engine, &mut Rng) -> Result<Vec<Tensor>>) {
    for isa in isas() {
        let share = if is_slow() { 10 } else { 1 };
        // These arrays are slow, and differ from the portable ones only in their width.
        #[cfg(test)]
        let share = if matches!(isa, Isa::Wide | Isa::Narrow) {
            3 * share
        } else {
            share
        };
        for seed in 0..cases.div_ceil(share) {
            let [alone, together] = [1, 3 + seed as usize % 3].map(|threads| {
                let engine = guarded(isa, threads);
                let name = format!("seed {seed} on {isa:?} with {threads} threads");
                let results = with_time_limit(&name, || case(&engine, &mut Rng::new(seed)))
                    .unwrap_or_else(|error| panic!("{name}: {error}"));
                let bits: Vec<u64> = results
                    .into_iter()
                    .flat_map(|result| values(&result))
                    .map(f64::to_bits)
                    .collect();
                assert_eq!(engine.memory().tensors, 0, "seed {seed} left tensors alive");
                bits
            });
            assert!(
                alone == together,
                "seed {seed} on {isa:?} depends on the number of threads"
            );
        }
    }
}

/// Every index of a shape, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut position: usize| {
        let mut index = vec![0; shape.len()];
        for (at, size) in index.iter_mut().zip(shape).rev() {
            *at = position % size;
            position /= size;
        }
        index
    })
}

/// The position of `index` in a tensor of `shape` that is broadcast to the index's rank.
pub fn position(shape: &[usize], index: &[usize]) -> usize {
    shape
        .iter()
        .zip(&index[index.len() - shape.len()..])
        .fold(0, |position, (size, at)| position * size + at % size)
}

/// No element is NaN, or further than `bound` from the expected one.
#[track_caller]
pub fn assert_within(actual: &[f64], expected: &[f64], bound: f64, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= bound,
            "{what}: element {position} is {actual}, not {expected}"
        );
    }
}

/// The largest magnitude.
pub fn largest(values: &[f64]) -> f64 {
    values
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest))
}

/// Runs the kernel of a `float32` operation on operands of which some are `bfloat16`, as a
/// mixed-precision plan does. The result has the type of the first.
///
/// # Safety
/// The back end's kernel for `op` must take operands and a result of those types.
pub unsafe fn apply_mixed(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    let types = Vec::from_iter(inputs.iter().map(|input| input.ty().with_dtype(DType::F32)));
    let output = [op.outputs(&Vec::from_iter(&types))?[0]
        .spec()
        .with_dtype(inputs[0].dtype())];
    let specs = Vec::from_iter(inputs.iter().map(|input| input.spec()));
    let mut work = Work::single(&op, &specs, &output);
    if let Work::Op(call) = &mut work {
        call.is_mixed_precision = specs.iter().any(|spec| spec.dtype == DType::BF16);
    }
    Ok(inputs[0]
        .engine()
        .run(&work, inputs, &output)?
        .swap_remove(0))
}
