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
        let (input, inner) = (layer.input, self.layer.clone());
        ensure!(input.rank() >= 3, Shape, "the input must have shape [batch, steps, ..], not {input}");
        layer.fix_rank();
        inner.apply(&layer.engine.input(&input[2..], DType::F32)?)?;
        stepwise(move |x, call| {
            let shape = x.shape();
            let steps = x.reshape_to(shape.splice(0..2, &[shape[0] * shape[1]])?)?.with_mask(None);
            let y = inner.only(inner.run(&[steps], call.context)?)?;
            y.reshape_to(Shape::new([&shape[..2], y.shape().get(1..).unwrap_or_default()].concat())?)
        })
    }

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
            Ok(vec![mask.expand_dims(-1)?.select(&call.inputs[0], 0)?.with_mask(Some(&mask))])
        }))
    }
}
