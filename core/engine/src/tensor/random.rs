//! Where random tensors come from: an engine's seed, a fixed seed, or a stream that plans can
//! replay.

use alloc::vec::Vec;

use super::{
    Engine, EngineExt, Tensor, Variable, VariableExt, apply,
    record::symbol::{self, Draw, Step},
};
use crate::{
    dtype::DType,
    error::Result,
    op::{Distribution, Random, mix, state_for_seed},
    shape::{IntoSizes, Shape, Sizes, Spec},
};

impl Engine {
    /// Restarts everything random on this engine: tensors, initial weights, dropout and shuffling.
    /// A new engine starts from 0.
    pub fn set_seed(&self, seed: u64) {
        self.0.seed.set(seed);
    }

    /// A seed for something that will draw its own numbers.
    pub fn next_seed(&self) -> u64 {
        let state = self.0.seed.get();
        self.0.seed.set(mix(state, 0));
        mix(state, 1)
    }

    /// New random numbers. With an open size, or inside a custom layer, they become
    /// part of a model and are drawn anew for each batch. In a [`Plan`](crate::Plan), each run
    /// draws what this call would have.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let dice = Engine::cpu().random([100], Distribution::Integers { low: 1, high: 7 })?;
    /// assert_eq!(dice.max()?.item()?, 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn random(&self, shape: impl IntoSizes, distribution: Distribution) -> Result<Tensor> {
        let sizes = shape.into_sizes()?;
        if let Some(stream) = self.stream_seeded_at_each_run() {
            return stream.draw(sizes, distribution);
        }
        let seed = self.next_seed();
        if self.is_tracing() || !sizes.is_fixed() {
            return RandomStream::new(self, seed).draw(sizes, distribution);
        }
        self.random_from_seed(sizes, distribution, seed)
    }

    /// The random numbers that belong to `seed`, the same on every call.
    pub fn random_from_seed(
        &self,
        shape: impl IntoSizes,
        distribution: Distribution,
        seed: u64,
    ) -> Result<Tensor> {
        let sizes = shape.into_sizes()?;
        self.apply(
            Random {
                distribution,
                sizes,
                seed,
                first: 0,
                has_state: false,
            },
            &[],
        )
    }

    /// The numbers below `len` in a random order, as `int32`.
    pub fn permutation(&self, len: usize) -> Result<Tensor> {
        if self.is_recording() {
            let keys = Distribution::Integers {
                low: i32::MIN,
                high: i32::MAX,
            };
            return self.random([len], keys)?.argsort(0);
        }
        ensure!(
            !self.is_tracing(),
            Argument,
            "a permutation made in a custom function would be the same on every call";
            "sort random numbers instead, as random_uniform([n]).argsort() does"
        );
        ensure!(
            i32::try_from(len).is_ok(),
            Shape,
            "a permutation of {len} does not fit in int32"
        );
        // Allocated first, so that the memory limit also guards the host's copy.
        self.tensor_with([len], || {
            let seed = self.next_seed();
            let mut order = Vec::with_capacity(len);
            for next in 0..len {
                order.push(next as i32);
                let place = (u128::from(mix(seed, next as u64)) * (next as u128 + 1)) >> 64;
                order.swap(next, place as usize);
            }
            order
        })
    }

    /// While a program is recorded, the stream for one of its draws.
    fn stream_seeded_at_each_run(&self) -> Option<RandomStream> {
        let mut recording = self.0.recording.borrow_mut();
        let seeded = &mut recording.as_mut()?.program.seeded;
        let state = Variable::zeros(self, state_spec());
        state.set_name("random state");
        seeded.push(state.clone());
        Some(RandomStream { state })
    }

    /// Sets `state` so that its next draw is what [`random`](Self::random) would give now.
    pub(crate) fn seed_state(&self, state: &Variable) -> Result<()> {
        state.write_bytes(&state_for_seed(self.next_seed()).to_le_bytes())
    }
}

/// A sequence of random tensors whose position is kept on the device, so that a
/// [`Plan`](crate::Plan) or a model which draws from it gets new numbers on every run.
#[derive(Clone, Debug)]
pub struct RandomStream {
    pub(crate) state: Variable,
}

impl RandomStream {
    /// The stream that belongs to `seed`. It allocates eight bytes at the first draw.
    pub fn new(engine: &Engine, seed: u64) -> Self {
        let start = mix(seed, 0);
        let state = Variable::deferred(engine, state_spec(), move |engine| {
            engine.tensor([2], &[start as i32, (start >> 32) as i32])
        });
        state.set_name("random state");
        Self { state }
    }

    /// The stream whose position is `state`, which came from [`state`](Self::state).
    pub fn from_state(state: Variable) -> Result<Self> {
        let needed = state_spec();
        ensure!(
            state.spec() == needed,
            Shape,
            "a random state must be {needed}, not {}",
            state.spec()
        );
        Ok(Self { state })
    }

    /// The variable that holds its position, for saving.
    pub fn state(&self) -> &Variable {
        &self.state
    }

    /// The next tensor of the stream.
    pub fn draw(&self, shape: impl IntoSizes, distribution: Distribution) -> Result<Tensor> {
        self.draw_from(0, shape.into_sizes()?, distribution)
    }

    /// The part of the next tensor that starts at position `first`.
    pub(crate) fn draw_from(
        &self,
        first: usize,
        sizes: Sizes,
        distribution: Distribution,
    ) -> Result<Tensor> {
        let engine = self.state.engine();
        if !engine.is_recording() && (engine.is_tracing() || !sizes.is_fixed()) {
            let draw = Draw {
                sizes,
                distribution,
                stream: self.clone(),
            };
            return Ok(symbol::extend(engine, Step::Draw(draw), &[])?.swap_remove(0));
        }
        let op = Random {
            distribution,
            sizes,
            seed: 0,
            first,
            has_state: true,
        };
        let mut outputs = apply(engine, op, &[&self.state.value()?.without_provenance()])?;
        self.state.assign(&outputs[1])?;
        Ok(outputs.swap_remove(0))
    }
}

fn state_spec() -> Spec {
    Spec {
        shape: Shape::new([2]).unwrap_or_default(),
        dtype: DType::I32,
    }
}
