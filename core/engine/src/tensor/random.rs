//! Where random tensors come from: an engine's seed, a fixed seed, or a stream that plans can replay.

use alloc::vec::Vec;

use crate::{DType, Engine, Result, Shape, Spec, Tensor, Variable, op::Random};

/// What random numbers are drawn from. All give `float32` except `Integers`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Distribution {
    /// From `low` up to, but not including, `high`.
    Uniform { low: f64, high: f64 },
    /// The bell curve.
    Normal { mean: f64, stddev: f64 },
    /// The bell curve, cut off two `stddev` from the mean.
    TruncatedNormal { mean: f64, stddev: f64 },
    /// `int32` from `low` up to, but not including, `high`.
    Integers { low: i32, high: i32 },
}

/// The `count`th number of the SplitMix64 sequence that starts at `seed`.
pub(crate) fn mix(seed: u64, count: u64) -> u64 {
    let z = seed.wrapping_add(count.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

impl Engine {
    /// Restarts everything random on this engine: tensors, initial weights, dropout and shuffling.
    /// A new engine starts from 0.
    pub fn set_seed(&self, seed: u64) {
        self.0.seed.set(seed);
    }

    /// What to give [`set_seed`](Self::set_seed) to draw the same numbers from here on again.
    #[cfg(feature = "nn")]
    #[doc(hidden)]
    pub fn seed(&self) -> u64 {
        self.0.seed.get()
    }

    /// A seed for something that will draw its own numbers.
    pub fn next_seed(&self) -> u64 {
        let state = self.0.seed.get();
        self.0.seed.set(mix(state, 0));
        mix(state, 1)
    }

    /// New random numbers. With an [`OPEN`](crate::OPEN) size, or inside a custom layer, they become
    /// part of a model and are drawn anew for each batch.
    ///
    /// ```
    /// # use nnscript_core::prelude::*;
    /// let dice = Engine::cpu().random([100], Distribution::Integers { low: 1, high: 7 })?;
    /// assert_eq!(dice.max()?.item()?, 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn random(&self, shape: impl AsRef<[usize]>, distribution: Distribution) -> Result<Tensor> {
        self.refuse_recording()?;
        #[cfg(feature = "nn")]
        return crate::nn::symbol::random(self, Shape::new(shape)?, distribution);
        #[cfg(not(feature = "nn"))]
        self.random_from_seed(shape, distribution, self.next_seed())
    }

    /// The random numbers that belong to `seed`, the same on every call.
    pub fn random_from_seed(
        &self,
        shape: impl AsRef<[usize]>,
        distribution: Distribution,
        seed: u64,
    ) -> Result<Tensor> {
        self.apply(Random { distribution, shape: Shape::new(shape)?, seed, first: 0 }, &[])
    }

    /// The numbers below `len` in a random order, as `int32`.
    pub fn permutation(&self, len: usize) -> Result<Tensor> {
        self.refuse_recording()?;
        ensure!(i32::try_from(len).is_ok(), Shape, "a permutation of {len} does not fit in int32");
        // Allocated first, so that the memory limit also guards the host's copy.
        self.tensor_with([len], || {
            let (mut order, seed) = (Vec::with_capacity(len), self.next_seed());
            for next in 0..len {
                order.push(next as i32);
                let place = (u128::from(mix(seed, next as u64)) * (next as u128 + 1)) >> 64;
                order.swap(next, place as usize);
            }
            order
        })
    }

    fn refuse_recording(&self) -> Result<()> {
        ensure!(!self.is_recording(), Argument, "numbers drawn while a plan is recorded would be the same on every run";
            "draw them from a RandomStream");
        Ok(())
    }
}

/// A sequence of random tensors whose position is kept on the device, so that a [`Plan`](crate::Plan)
/// which draws from it gets new numbers on every run.
#[derive(Clone, Debug)]
pub struct RandomStream(pub(crate) Variable);

impl RandomStream {
    /// The stream that belongs to `seed`. It allocates eight bytes at the first draw.
    pub fn new(engine: &Engine, seed: u64) -> Self {
        let (start, spec) = (mix(seed, 0), Self::state());
        let state = Variable::deferred(engine, spec, move |engine| {
            engine.tensor([2], &[start as i32, (start >> 32) as i32])
        });
        state.set_name("random state");
        Self(state)
    }

    pub(crate) fn state() -> Spec {
        Spec { shape: Shape::new([2]).unwrap_or_default(), dtype: DType::I32 }
    }

    /// The next tensor of the stream.
    pub fn draw(&self, shape: impl AsRef<[usize]>, distribution: Distribution) -> Result<Tensor> {
        self.draw_from(0, Shape::new(shape)?, distribution)
    }

    /// [`draw`](Self::draw) where the first axis runs over the samples. A rank gets its rows of the batch's numbers.
    #[cfg(feature = "nn")]
    pub(crate) fn draw_by_sample(
        &self,
        shape: impl AsRef<[usize]>,
        distribution: Distribution,
    ) -> Result<Tensor> {
        let shape = Shape::new(shape)?;
        let first = self.0.engine().share().map_or(0, |share| {
            let (each, start) = (shape.size() / share.rows.len(), share.rows.start);
            // Past 2^32 numbers, a rank's are still its own but no longer those of a single process.
            let room = (u32::MAX as usize).saturating_sub(shape.size());
            each.wrapping_mul(start).checked_rem(room).unwrap_or(0)
        });
        self.draw_from(first, shape, distribution)
    }

    fn draw_from(&self, first: usize, shape: Shape, distribution: Distribution) -> Result<Tensor> {
        let state = self.0.value()?;
        let mut outputs =
            state.engine().apply_all(Random { distribution, shape, seed: 0, first }, &[&state])?;
        drop(state);
        self.0.assign(&outputs[1])?;
        Ok(outputs.swap_remove(0))
    }
}
