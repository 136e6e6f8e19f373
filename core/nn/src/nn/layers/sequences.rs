//! Layers that treat the steps of a sequence one by one.

use super::kit::*;

class! {
    /// Applies a layer to every step of a sequence, with the same weights.
    pub TimeDistributed: Layer (
        /// The layer, or a model.
        layer: Layer,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for TimeDistributed {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let input = layer.input;
        let inner = self.layer.clone();
        ensure!(
            input.rank() >= 3,
            Shape,
            "the input must have shape [batch, steps, ..], not {input}"
        );
        layer.fix_rank();
        inner.apply(&layer.engine.input(&input[2..], DType::F32)?)?;
        Ok(Box::new(move |call| {
            let x = &call.inputs[0];
            let sizes = x.sizes();
            let as_samples =
                |x: &Tensor| x.reshape_to(x.sizes().splice(0..2, [sizes.product(0..2)])?);
            let as_steps =
                |y: &Tensor| y.reshape_to(y.sizes().splice(0..y.rank().min(1), sizes.of(0..2))?);
            // Where each step is itself a sequence, the mask is the inner layer's to heed.
            let within = x.mask().filter(|mask| mask.rank() > 2);
            let steps = as_samples(x)?.with_mask(within.map(as_samples).transpose()?.as_ref());
            let y = inner.only(inner.run(&[steps], call.context)?)?;
            let mask = match (within, y.mask()) {
                (None, _) => x.mask().cloned(),
                (Some(_), Some(handed_on)) => Some(as_steps(handed_on)?),
                (Some(within), None) => Some(within.any(&within.axes()[2..], false)?),
            };
            Ok(vec![as_steps(&y)?.with_mask(mask.as_ref())])
        }))
    }
}

impl Stock for TimeDistributed {
    fn inner(&self) -> Option<&Layer> {
        Some(&self.layer)
    }
}

class! {
    /// Marks as padding each step whose features all equal a value, and sets them to zero.
    pub Masking: Layer () {
        /// That value.
        mask_value: f64 = 0.0,
    }
    positional: 1, unimplemented: []
}

impl Definition for Masking {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let value = self.mask_value;
        Ok(Box::new(move |call| {
            let mask = call.inputs[0].not_equal(value)?.any([-1], false)?;
            Ok(vec![
                mask.expand_dims(-1)?
                    .select(&call.inputs[0], 0)?
                    .with_mask(Some(&mask)),
            ])
        }))
    }
}

impl Stock for Masking {}

class! {
    /// Gives the place of each step, from zero, as `[batch, steps]`. An `Embedding` can learn a vector for
    /// each.
    pub Positions: Layer (
        /// The most steps. A longer sequence is an error.
        max_length: usize => POSITIVE,
    ) {}
    positional: 1, unimplemented: []
}

impl Definition for Positions {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let most = self.max_length;
        stepwise(move |x, _| {
            let steps = x.size_of(1)?;
            ensure!(
                steps.fixed().is_none_or(|steps| steps as usize <= most),
                Shape,
                "the sequences have {} steps, and the model takes at most {most}",
                x.shape()[1];
                "cut them to that length"
            );
            x.engine()
                .count_to(&steps)?
                .broadcast_to(Sizes::new([x.size_of(0)?, steps])?)
        })
    }
}

impl Stock for Positions {}
