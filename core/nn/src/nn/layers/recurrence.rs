//! What the recurrent layers share: their weights, and the run over a sequence.

use super::kit::*;
use crate::{
    Distribution, RandomStream, Spec,
    nn::definition::{Call, Role},
    op::{Cell, Recurrent},
};

/// The settings of any recurrent layer.
#[derive(Clone)]
pub(in crate::nn) struct Recurrence {
    pub cell: Cell,
    pub units: usize,
    /// Of the state, and of the gates.
    pub activations: [Activation; 2],
    /// Of the kernel, the recurrent kernel and the bias.
    pub initializers: [Initializer; 3],
    pub regularizers: [Option<Regularizer>; 3],
    pub use_bias: bool,
    pub unit_forget_bias: bool,
    pub reset_after: bool,
    /// Of the inputs, and of the state.
    pub dropout: [f64; 2],
    pub seed: Option<u64>,
    pub return_sequences: bool,
    pub return_state: bool,
    pub go_backwards: bool,
}

pub(super) struct Runner {
    settings: Recurrence,
    kernel: Variable,
    recurrent: Variable,
    bias: Option<Variable>,
    stream: Option<RandomStream>,
}

impl Recurrence {
    pub(super) fn states(&self) -> usize {
        if self.cell == Cell::Lstm { 2 } else { 1 }
    }

    pub(super) fn build(&self, layer: &mut Builder) -> Result<Runner> {
        layer.expect_axes(&["batch", "steps", "features"])?;
        let (features, sums) = (layer.size_of(-1)?, Shape::new([self.cell.gates(), self.units])?.size());
        let ([of_kernel, of_recurrent, _], [on_kernel, on_recurrent, _]) =
            (&self.initializers, &self.regularizers);
        Ok(Runner {
            kernel: layer.weight("kernel", &[features, sums], of_kernel, on_kernel)?,
            recurrent: layer.weight("recurrent_kernel", &[self.units, sums], of_recurrent, on_recurrent)?,
            bias: self.use_bias.then(|| self.bias(layer, sums)).transpose()?,
            stream: (self.dropout != [0.0; 2]).then(|| layer.random_stream(self.seed)).transpose()?,
            settings: self.clone(),
        })
    }

    fn bias(&self, layer: &mut Builder, sums: usize) -> Result<Variable> {
        if !self.unit_forget_bias {
            return layer.weight(
                "bias",
                &[2, sums][usize::from(!self.reset_after)..],
                &self.initializers[2],
                &self.regularizers[2],
            );
        }
        let (units, spec, values) =
            (self.units, Spec::new([sums], DType::F32)?, self.initializers[2].seeded(&layer.engine)?);
        let bias = Variable::deferred(&layer.engine, spec, move |engine| {
            let forget_gate =
                engine.tensor_from_fn(spec.shape, DType::Bool, |i| f64::from(i / units == 1))?;
            forget_gate.select(1.0, values(engine, spec.shape)?)
        });
        layer.add("bias", bias, Role::Trained(self.regularizers[2].clone()))
    }
}

/// The mask of a recurrent layer's call, checked against its sequence.
pub(super) fn mask_of(call: &Call) -> Result<Option<Tensor>> {
    let steps = Shape::new(&call.inputs[0].shape()[..2])?;
    let checked = |mask: &Tensor| {
        ensure!(mask.shape() == steps, Shape, "the mask must have shape {steps}, not {}", mask.shape());
        mask.astype(DType::Bool)
    };
    call.mask.or(call.inputs[0].mask()).map(checked).transpose()
}

impl Runner {
    /// The output and then the last states. With `zero_masked`, masked steps give zeros and do not repeat the state.
    pub fn run(&self, call: &Call, initial: &[Tensor], zero_masked: bool) -> Result<Vec<Tensor>> {
        let Recurrence { units, go_backwards, activations, reset_after, cell, .. } = self.settings;
        let in_order = |x: Tensor| if go_backwards { x.flip(1) } else { Ok(x) };
        // As in Keras, a layer that is given a state heeds only a mask that it is given too.
        let mask = mask_of(call)?.filter(|_| initial.is_empty() || call.mask.is_some());
        let (x, mask) = (in_order(call.inputs[0].astype(DType::F32)?)?, mask.map(in_order).transpose()?);
        let (batch, steps) = (x.shape()[0], x.shape()[1]);
        ensure!(steps > 0, Shape, "the sequences of shape {} have no steps", x.shape());
        let mut first = Vec::new();
        for state in initial {
            ensure!(
                state.shape() == [batch, units],
                Shape,
                "an initial state must have shape [{batch}, {units}], not {}",
                state.shape()
            );
            first.push(state.astype(DType::F32)?);
        }

        let x = self.kept(call, 0, &[batch, 1, x.shape()[2]])?.into_iter().try_fold(x, |x, kept| x * kept)?;
        let (bias, recurrent_bias) = self.biases()?;
        let projected =
            bias.into_iter().try_fold(x.matmul(&self.kernel.value()?)?, |sums, bias| sums + bias)?;
        let kept = self.kept(call, 1, &[batch, units])?;
        let is_usual = activations == [Activation::Tanh, Activation::Sigmoid]
            && (cell != Cell::Gru || reset_after)
            && kept.is_none();
        let (states, last) = match is_usual {
            true => self.fused(&projected, &first, &mask, recurrent_bias)?,
            false => self.unrolled(&projected, first, &mask, recurrent_bias, kept)?,
        };
        let output = match (self.settings.return_sequences, mask.filter(|_| zero_masked)) {
            (true, Some(mask)) => mask.expand_dims(2)?.select(states, 0)?,
            (true, None) => states,
            (false, _) => last[0].clone(),
        };
        Ok([vec![output], if self.settings.return_state { last } else { vec![] }].concat())
    }

    /// In training, the factors of a dropout that is the same at every step.
    fn kept(&self, call: &Call, which: usize, shape: &[usize]) -> Result<Option<Tensor>> {
        let rate = self.settings.dropout[which];
        let draw = |stream: &RandomStream| {
            stream
                .draw_by_sample(shape, Distribution::Uniform { low: 0.0, high: 1.0 })?
                .greater_equal(rate)?
                / (1.0 - rate)
        };
        self.stream.as_ref().filter(|_| call.context.training && rate > 0.0).map(draw).transpose()
    }

    /// What is added to the projections, and what a GRU adds to its candidate's recurrent sum.
    fn biases(&self) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let bias = self.bias.as_ref().map(Variable::value).transpose()?;
        let Some(both) = bias.as_ref().filter(|_| self.settings.reset_after) else { return Ok((bias, None)) };
        let (units, recurrent) = (self.settings.units, both.index(0, 1)?);
        let of_gates = recurrent.slice(0, ..-(units as isize))?.pad([[0, units]], 0.0)?;
        Ok((Some(both.index(0, 0)?.add(of_gates)?), Some(recurrent.slice(0, -(units as isize)..)?)))
    }

    fn fused(
        &self,
        projected: &Tensor,
        first: &[Tensor],
        mask: &Option<Tensor>,
        bias: Option<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let (absent, kernel) = (projected.engine().zeros([0], DType::F32)?, self.recurrent.value()?);
        let optional = [first.first(), first.get(1), mask.as_ref(), bias.as_ref()]
            .map(|operand| operand.unwrap_or(&absent));
        let outputs = projected
            .engine()
            .apply_all(Recurrent(self.settings.cell), &[&[projected, &kernel][..], &optional].concat())?;
        let last = outputs[..self.settings.states()].iter().map(|all| all.index(1, -1)).try_vec()?;
        Ok((outputs[0].clone(), last))
    }

    /// Step by step in ordinary operations, for the settings that have no kernel.
    fn unrolled(
        &self,
        projected: &Tensor,
        mut states: Vec<Tensor>,
        mask: &Option<Tensor>,
        bias: Option<Tensor>,
        kept: Option<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        const MOST_STEPS: usize = 10_000;
        let steps = projected.shape()[1];
        ensure!(steps <= MOST_STEPS, Argument, "with these options the layer is unrolled, which takes at most {MOST_STEPS} steps, not {steps}";
            "use the default activations and no recurrent_dropout, or shorter sequences");
        let (Recurrence { units, cell, reset_after, activations: [activate, gate], .. }, kernel) =
            (self.settings.clone(), self.recurrent.value()?);
        states.resize(
            self.settings.states(),
            projected.engine().zeros([projected.shape()[0], units], DType::F32)?,
        );
        let part = |sums: &Tensor, index: usize| {
            sums.slice(1, (index * units) as isize..((index + 1) * units) as isize)
        };
        let mut outputs = Vec::new();
        for step in 0..projected.shape()[1] as isize {
            let (x, seen) = (
                projected.index(1, step)?,
                kept.iter().try_fold(states[0].clone(), |state, kept| state * kept)?,
            );
            let recurrent = seen.matmul(&kernel)?;
            let sums = x.add(&recurrent)?;
            let gate = |index| gate.apply(&part(&sums, index)?);
            let next = match cell {
                Cell::Simple => vec![activate.apply(&sums)?],
                Cell::Gru => {
                    let reset = match reset_after {
                        true => {
                            bias.iter().try_fold(part(&recurrent, 2)?, |sum, bias| sum + bias)? * gate(1)?
                        }
                        false => seen.mul(gate(1)?)?.matmul(&part(&kernel, 2)?),
                    };
                    let candidate = activate.apply(&part(&x, 2)?.add(reset?)?)?;
                    vec![gate(0)?.mul(states[0].sub(&candidate)?)?.add(candidate)?]
                }
                Cell::Lstm => {
                    let cell =
                        gate(1)?.mul(&states[1])?.add(gate(0)?.mul(activate.apply(&part(&sums, 2)?)?)?)?;
                    vec![gate(3)?.mul(activate.apply(&cell)?)?, cell]
                }
            };
            for (state, next) in states.iter_mut().zip(next) {
                *state = mask
                    .iter()
                    .try_fold(next, |next, mask| mask.slice(1, step..=step)?.select(next, &*state))?;
            }
            outputs.push(states[0].clone());
        }
        Ok((Tensor::stack(&outputs, 1)?, states))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        nn::{Gru, Lstm, SimpleRnn},
        testing::*,
    };

    #[test]
    fn the_fused_recurrences_and_their_gradients_match_the_unrolled_ones() {
        on_every_machine(90, |engine, rng| {
            let (batch, steps, units) =
                (rng.pick(&[1, 2, 7, 33, 101]), rng.pick(&[1, 2, 5]), rng.pick(&[1, 3, 8, 9, 17, 33]));
            let layers: [Layer; 3] =
                [SimpleRnn::new(units).into(), Gru::new(units).into(), Lstm::new(units).into()];
            let settings = layers[rng.below(3)].definition().and_then(Definition::recurrence).unwrap();
            let runner =
                settings.build(&mut Builder::new(engine, &[Shape::new([batch, steps, 1])?], vec![]))?;
            let mask = rng.flip().then(|| rng.tensor(engine, &[batch, steps]).greater(-0.3)).transpose()?;
            let mut shapes = vec![vec![batch, steps, settings.cell.gates() * units], vec![units]];
            shapes.resize(2 + if rng.flip() { settings.states() } else { 0 }, vec![batch, units]);
            let mut variables =
                shapes.iter().map(|shape| Variable::new(&rng.tensor(engine, shape))).try_vec()?;
            variables.push(runner.recurrent.clone());
            let weights = [rng.tensor(engine, &[batch, steps, units]), rng.tensor(engine, &[batch, units])];

            let results = |fused: bool| {
                let mut states = None;
                let (_, gradients) = engine.partial_gradients(&variables, || {
                    let values = variables[..shapes.len()].iter().map(Variable::value).try_vec()?;
                    let (bias, first) =
                        ((settings.cell == Cell::Gru).then(|| values[1].clone()), values[2..].to_vec());
                    let (all, last) = if fused {
                        runner.fused(&values[0], &first, &mask, bias)
                    } else {
                        runner.unrolled(&values[0], first, &mask, bias, None)
                    }?;
                    states.insert(all).mul(&weights[0])?.sum()?
                        + last[last.len() - 1].mul(&weights[1])?.sum()?
                })?;
                Ok::<Vec<_>, crate::Error>(gradients.into_iter().chain([states]).flatten().collect())
            };
            let (fused, unrolled) = (results(true)?, results(false)?);
            assert_eq!(fused.len(), unrolled.len());
            for (which, (fused, unrolled)) in fused.iter().zip(&unrolled).enumerate() {
                assert_close(fused, &values(unrolled), 2e-5, (settings.cell, &shapes, which));
            }
            Ok(fused)
        });
    }
}
