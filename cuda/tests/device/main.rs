//! Every operation against the CPU, on each device that the driver has: real cards, or the
//! stand-in's three.

mod attention;
mod elementwise;
mod empty;
mod faults;
mod matmul;
mod movement;
mod plans;
mod recurrent;
mod reductions;
mod training;

use std::fmt::Debug;

use nnscript_core::{DType, Distribution, Engine, Result, Tensor};
use nnscript_engine::ext::TensorExt;
use nnscript_engine::op;

const DTYPES: [DType; 6] = [
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::I32,
    DType::U8,
    DType::Bool,
];

/// An engine on each device, of which there must be one. `NNSCRIPT_TEST_MULTIPROCESSORS=1,2` adds the first again as if
/// it had those many, since a large card would choose the smallest tiles for every size that a test can afford.
fn devices() -> impl Iterator<Item = Engine> {
    let first = nnscript_cuda::open(0).unwrap().engine;
    let counts = std::env::var("NNSCRIPT_TEST_MULTIPROCESSORS").unwrap_or_default();
    let as_if = |count: &str| {
        nnscript_cuda::open_as_if(0, Some(count.parse().unwrap()))
            .unwrap()
            .engine
    };
    let others = Vec::from_iter(counts.split_terminator(',').map(as_if));
    [first]
        .into_iter()
        .chain(others)
        .chain((1..).map_while(|index| Some(nnscript_cuda::open(index).ok()?.engine)))
}

/// A seeded source of choices and of data, which gives every engine the same.
struct Rng(Engine);

impl Rng {
    fn new(seed: u64) -> Self {
        let cpu = Engine::cpu();
        cpu.set_seed(seed);
        Self(cpu)
    }

    fn below(&self, limit: usize) -> usize {
        (self.0.next_seed() % limit as u64) as usize
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn flip(&self) -> bool {
        self.below(2) == 1
    }

    fn shape(&self, rank: usize, sizes: &[usize]) -> Vec<usize> {
        (0..rank).map(|_| self.pick(sizes)).collect()
    }

    /// Uniform between -1 and 1.
    fn floats(&self, engine: &Engine, shape: &[usize]) -> Result<Tensor> {
        moved(
            engine,
            &self.0.random(
                shape,
                Distribution::Uniform {
                    low: -1.0,
                    high: 1.0,
                },
            )?,
        )
    }

    /// Whole numbers from `low` up to `high`, as `dtype`.
    fn whole(
        &self,
        engine: &Engine,
        shape: &[usize],
        low: i32,
        high: i32,
        dtype: DType,
    ) -> Result<Tensor> {
        moved(
            engine,
            &self
                .0
                .random(shape, Distribution::Integers { low, high })?
                .astype(dtype)?,
        )
    }

    /// Small values that suit `dtype`, with many ties among integers.
    fn any(&self, engine: &Engine, shape: &[usize], dtype: DType) -> Result<Tensor> {
        match dtype {
            DType::Bool => self.whole(engine, shape, 0, 2, dtype),
            DType::U8 | DType::I32 => self.whole(engine, shape, -5, 12, dtype),
            _ => moved(
                engine,
                &self.floats(&self.0, shape)?.mul(3.0)?.astype(dtype)?,
            ),
        }
    }
}

fn moved(engine: &Engine, tensor: &Tensor) -> Result<Tensor> {
    engine.tensor_from_bytes(tensor.shape(), tensor.dtype(), &tensor.to_bytes()?)
}

/// Each value is within `tolerance` of the expected one, relatively where that is above one. With
/// any tolerance at all, a 16-bit float may also have rounded the other way.
#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, what: impl Debug) {
    assert_eq!(actual.spec(), expected.spec(), "{what:?}");
    let step = match actual.dtype() {
        DType::BF16 if tolerance > 0.0 => 1.0 / 128.0,
        DType::F16 if tolerance > 0.0 => 1.0 / 1024.0,
        _ => 0.0,
    };
    let tolerance = if actual.dtype().is_float() {
        tolerance
    } else {
        0.0
    };
    for (i, (a, e)) in actual
        .to_f64_vec()
        .unwrap()
        .into_iter()
        .zip(expected.to_f64_vec().unwrap())
        .enumerate()
    {
        let is_near =
            e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0) + step * e.abs();
        let agrees = a == e || (a.is_nan() && e.is_nan()) || is_near;
        assert!(
            agrees,
            "{what:?}: element {i} of {} is {a}, not {e}",
            actual.spec()
        );
    }
}

/// Runs `cases` seeded cases on the CPU and on every device, and compares the tensors that they
/// return.
#[track_caller]
fn agree(cases: u64, tolerance: f64, case: impl Fn(&Engine, &Rng) -> Result<Vec<Tensor>>) {
    let cpu = Engine::cpu();
    let engines = Vec::from_iter(devices());
    for seed in 0..cases {
        let run = |engine: &Engine| {
            engine.set_seed(seed);
            case(engine, &Rng::new(seed)).unwrap_or_else(|error| panic!("seed {seed}: {error}"))
        };
        let expected = run(&cpu);
        assert!(!expected.is_empty(), "seed {seed} compares nothing");
        for (device, engine) in engines.iter().enumerate() {
            let actual = run(engine);
            assert_eq!(actual.len(), expected.len());
            for (result, (actual, expected)) in actual.into_iter().zip(&expected).enumerate() {
                assert_close(
                    &actual,
                    expected,
                    tolerance,
                    format_args!("cuda:{device}, seed {seed}, result {result}"),
                );
            }
            assert_eq!(engine.memory().tensors, 0, "seed {seed} left tensors alive");
        }
    }
}

/// The first output of one operation.
fn apply(op: impl Into<op::Op>, inputs: &[&Tensor]) -> Result<Tensor> {
    Ok(nnscript_engine::op::apply(inputs[0].engine(), op, inputs)?.swap_remove(0))
}
