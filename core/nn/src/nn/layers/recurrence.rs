//! What the recurrent layers share: their weights, and the run over a sequence.

use super::{kit::*, noise::UNIT_INTERVAL};
use crate::{
    OPEN, RandomStream, Spec,
    control::{ScanOptions, Scanned, scan},
    op::{self, Cell, Recurrent},
    parallel::draw_by_sample,
};

/// The settings of any recurrent layer.
#[derive(Clone)]
pub(in crate::nn) struct Recurrence {
    pub cell: Cell,
    pub units: usize,
    /// Of the state, and of the gates.
    pub activations: [AnyActivation; 2],
    /// Of the kernel, the recurrent kernel and the bias.
    pub initializers: [Initializer; 3],
    pub regularizers: [Option<Regularizer>; 3],
    pub constraints: [Option<Constraint>; 3],
    pub use_bias: bool,
    pub unit_forget_bias: bool,
    pub reset_after: bool,
    /// Of the inputs, and of the state.
    pub dropout: [f64; 2],
    pub seed: Option<u64>,
    pub return_sequences: bool,
    pub return_state: bool,
    pub go_backwards: bool,
    pub stateful: bool,
}

/// A recurrent layer, or one direction of a bidirectional one, once it is built.
pub(super) struct Rnn {
    settings: Recurrence,
    kernel: Variable,
    recurrent: Variable,
    bias: Option<Variable>,
    stream: Option<RandomStream>,
    /// What a stateful layer's last batch ended in.
    states: Vec<Variable>,
}

impl Recurrence {
    pub(super) fn states(&self) -> usize {
        if self.cell == Cell::Lstm { 2 } else { 1 }
    }

    pub(super) fn build(&self, layer: &mut Builder) -> Result<Rnn> {
        layer.expect_axes(&["batch", "steps", "features"])?;
        let features = layer.size_of(-1)?;
        let sums = Shape::new([self.cell.gates(), self.units])?.size();
        let [of_kernel, of_recurrent, _] = &self.initializers;
        let [on_kernel, on_recurrent, _] = &self.regularizers;
        let [kernel_constraint, recurrent_constraint, _] = &self.constraints;
        for activation in self
            .activations
            .iter()
            .filter(|it| matches!(it, AnyActivation::Layer(_)))
        {
            activation.build(layer, self.units)?;
        }
        Ok(Rnn {
            kernel: layer.weight(
                "kernel",
                &[features, sums],
                of_kernel,
                on_kernel,
                kernel_constraint,
            )?,
            recurrent: layer.weight(
                "recurrent_kernel",
                &[self.units, sums],
                of_recurrent,
                on_recurrent,
                recurrent_constraint,
            )?,
            bias: self.use_bias.then(|| self.bias(layer, sums)).transpose()?,
            stream: (self.dropout != [0.0; 2])
                .then(|| layer.random_stream(self.seed))
                .transpose()?,
            states: self.state_variables(layer)?,
            settings: self.clone(),
        })
    }

    fn state_variables(&self, layer: &mut Builder) -> Result<Vec<Variable>> {
        if !self.stateful {
            return Ok(Vec::new());
        }
        ensure!(
            layer.input[0] != OPEN,
            Shape,
            "a stateful layer must know how many sequences a batch has";
            "give the Input a batch_size"
        );
        let spec = Spec::new([layer.input[0], self.units], DType::F32)?;
        let state = |_| layer.add("state", Variable::zeros(&layer.engine, spec), Role::State);
        (0..self.states()).map(state).try_vec()
    }

    fn bias(&self, layer: &mut Builder, sums: usize) -> Result<Variable> {
        if !self.unit_forget_bias {
            return layer.weight(
                "bias",
                &[2, sums][usize::from(!self.reset_after)..],
                &self.initializers[2],
                &self.regularizers[2],
                &self.constraints[2],
            );
        }
        let units = self.units;
        let spec = Spec::new([sums], DType::F32)?;
        let bias =
            self.initializers[2].variable_as(&layer.engine, spec, spec.shape, move |values| {
                let is_forget_gate = |i| f64::from(i / units == 1);
                values
                    .engine()
                    .tensor_from_fn(spec.shape, DType::Bool, is_forget_gate)?
                    .select(1.0, values)
            })?;
        let bias = layer.add("bias", bias, Role::Trained(self.regularizers[2].clone()))?;
        layer.constrain(bias, &self.constraints[2])
    }
}

/// The mask of a recurrent layer's call, checked against its sequence.
pub(super) fn mask_of(call: &Call) -> Result<Option<Tensor>> {
    let steps = Sizes::new(call.inputs[0].sizes().of(0..2))?;
    let checked = |mask: &Tensor| {
        ensure!(
            mask.sizes().may_equal(&steps),
            Shape,
            "the mask must have shape {steps}, not {}",
            mask.shape()
        );
        mask.astype(DType::Bool)
    };
    call.mask.or(call.inputs[0].mask()).map(checked).transpose()
}

impl Rnn {
    /// The output and then the last states. With `zero_masked`, masked steps give zeros and do not
    /// repeat the state.
    pub fn run(&self, call: &Call, initial: &[Tensor], zero_masked: bool) -> Result<Vec<Tensor>> {
        let Recurrence {
            units,
            go_backwards,
            ref activations,
            reset_after,
            cell,
            ..
        } = self.settings;
        let in_order = |x: Tensor| if go_backwards { x.flip(1) } else { Ok(x) };
        // As in Keras, a layer that is given a state heeds only a mask that it is given too.
        let mask = mask_of(call)?.filter(|_| initial.is_empty() || call.mask.is_some());
        let mut x = in_order(call.inputs[0].astype(DType::F32)?)?;
        let mask = mask.map(in_order).transpose()?;
        ensure!(
            x.shape()[1] > 0,
            Shape,
            "the sequences of shape {} have no steps",
            x.shape()
        );
        let of_state = x.sizes().splice(1..3, [units])?;
        let remembered = self.states.iter().map(Variable::value).try_vec()?;
        ensure!(
            remembered.iter().all(|state| state.sizes().may_equal(&of_state)),
            Shape,
            "it is stateful, and so takes batches of {} sequences, not {}",
            remembered[0].shape()[0],
            of_state.get(0);
            "use that batch size, with a number of samples that it divides"
        );
        let mut first = Vec::new();
        for state in if initial.is_empty() {
            &remembered
        } else {
            initial
        } {
            ensure!(
                state.sizes().may_equal(&of_state),
                Shape,
                "an initial state must have shape {of_state}, not {}",
                state.shape()
            );
            first.push(state.astype(DType::F32)?);
        }

        if let Some(kept) = self.kept(call, 0, &x.sizes().with(1, 1)?)? {
            x = x.mul(kept)?;
        }
        let (bias, recurrent_bias) = self.biases()?;
        let mut projected = x.matmul(&self.kernel.value()?)?;
        if let Some(bias) = bias {
            projected = projected.add(bias)?;
        }
        let kept = self.kept(call, 1, &of_state)?;
        let has_kernel = *activations == [Activation::Tanh.into(), Activation::Sigmoid.into()]
            && (cell != Cell::Gru || reset_after)
            && kept.is_none();
        let (states, last) = if has_kernel {
            self.fused(&projected, &first, &mask, recurrent_bias)?
        } else {
            self.scanned(&projected, first, &mask, recurrent_bias, kept)?
        };
        for (variable, state) in self.states.iter().zip(&last) {
            variable.assign(state)?;
        }

        let output = match (self.settings.return_sequences, mask.filter(|_| zero_masked)) {
            (true, Some(mask)) => mask.expand_dims(2)?.select(states, 0)?,
            (true, None) => states,
            (false, _) => last[0].clone(),
        };
        Ok([
            vec![output],
            if self.settings.return_state {
                last
            } else {
                vec![]
            },
        ]
        .concat())
    }

    /// In training, the factors of a dropout that is the same at every step.
    fn kept(&self, call: &Call, which: usize, sizes: &Sizes) -> Result<Option<Tensor>> {
        let rate = self.settings.dropout[which];
        let Some(stream) = self
            .stream
            .as_ref()
            .filter(|_| call.context.training && rate > 0.0)
        else {
            return Ok(None);
        };
        draw_by_sample(stream, sizes, UNIT_INTERVAL)?
            .greater_equal(rate)?
            .div(1.0 - rate)
            .map(Some)
    }

    /// What is added to the projections, and what a GRU adds to its candidate's recurrent sum.
    fn biases(&self) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let bias = self.bias.as_ref().map(Variable::value).transpose()?;
        let Some(both) = bias.as_ref().filter(|_| self.settings.reset_after) else {
            return Ok((bias, None));
        };
        let units = self.settings.units;
        let recurrent = both.index(0, 1)?;
        let of_gates = recurrent
            .slice(0, ..-(units as isize))?
            .pad([[0, units]], 0.0)?;
        Ok((
            Some(both.index(0, 0)?.add(of_gates)?),
            Some(recurrent.slice(0, -(units as isize)..)?),
        ))
    }

    fn fused(
        &self,
        projected: &Tensor,
        first: &[Tensor],
        mask: &Option<Tensor>,
        bias: Option<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let absent = projected.engine().zeros([0], DType::F32)?;
        let kernel = self.recurrent.value()?;
        let optional = [first.first(), first.get(1), mask.as_ref(), bias.as_ref()]
            .map(|operand| operand.unwrap_or(&absent));
        let outputs = op::apply(
            projected.engine(),
            Recurrent(self.settings.cell),
            &[&[projected, &kernel][..], &optional].concat(),
        )?;
        let last = outputs[..self.settings.states()]
            .iter()
            .map(|all| all.index(1, -1))
            .try_vec()?;
        Ok((outputs[0].clone(), last))
    }

    /// As a scan of ordinary operations, for the settings that have no kernel.
    fn scanned(
        &self,
        projected: &Tensor,
        mut states: Vec<Tensor>,
        mask: &Option<Tensor>,
        bias: Option<Tensor>,
        kept: Option<Tensor>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let engine = projected.engine();
        let kernel = self.recurrent.value()?;
        let zeros = engine.zeros(
            projected.sizes().splice(1..3, [self.settings.units])?,
            DType::F32,
        )?;
        states.resize(self.settings.states(), zeros);
        let sequences = Vec::from_iter([projected].into_iter().chain(mask).cloned());

        let cell = |states: &[Tensor], step: &[Tensor]| {
            let seen = match &kept {
                Some(kept) => states[0].mul(kept)?,
                None => states[0].clone(),
            };
            let mut carry = self.step(&step[0], &seen, states, &kernel, bias.as_ref())?;
            if let Some(is_real) = step.get(1) {
                let is_real = is_real.expand_dims(1)?;
                carry = carry
                    .iter()
                    .zip(states)
                    .map(|(next, old)| is_real.select(next, old))
                    .try_vec()?;
            }
            Ok(Scanned {
                outputs: vec![carry[0].clone()],
                carry,
            })
        };
        let mut scanned = scan(engine, &states, &sequences, ScanOptions::along(1), &cell)?;
        Ok((scanned.outputs.swap_remove(0), scanned.carry))
    }

    /// The states after one step, from its projected input `x`. `seen` is the state after dropout.
    fn step(
        &self,
        x: &Tensor,
        seen: &Tensor,
        states: &[Tensor],
        kernel: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let units = self.settings.units;
        let [activation, gate_activation] = &self.settings.activations;
        let part = |sums: &Tensor, index: usize| {
            sums.slice(1, (index * units) as isize..((index + 1) * units) as isize)
        };
        let recurrent = seen.matmul(kernel)?;
        let sums = x.add(&recurrent)?;
        let gate = |index| gate_activation.apply(&part(&sums, index)?);
        Ok(match self.settings.cell {
            Cell::Simple => vec![activation.apply(&sums)?],
            Cell::Gru => {
                let reset = match (self.settings.reset_after, bias) {
                    (true, Some(bias)) => part(&recurrent, 2)?.add(bias)?.mul(gate(1)?)?,
                    (true, None) => part(&recurrent, 2)?.mul(gate(1)?)?,
                    (false, _) => seen.mul(gate(1)?)?.matmul(&part(kernel, 2)?)?,
                };
                let candidate = activation.apply(&part(x, 2)?.add(reset)?)?;
                vec![gate(0)?.mul(states[0].sub(&candidate)?)?.add(candidate)?]
            }
            Cell::Lstm => {
                let cell = gate(1)?
                    .mul(&states[1])?
                    .add(gate(0)?.mul(activation.apply(&part(&sums, 2)?)?)?)?;
                vec![gate(3)?.mul(activation.apply(&cell)?)?, cell]
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nn::{Gru, Lstm, SimpleRnn};
    use nnscript_engine::testing::*;

    #[test]
    fn the_fused_recurrences_and_their_gradients_match_the_unrolled_ones() {
        on_every_machine(90, |engine, rng| {
            let batch = rng.pick(&[1, 2, 7, 33, 101]);
            let steps = rng.pick(&[1, 2, 5]);
            let units = rng.pick(&[1, 3, 8, 9, 17, 33]);
            let layers: [Layer; 3] = [
                SimpleRnn::new(units).into(),
                Gru::new(units).into(),
                Lstm::new(units).into(),
            ];
            let settings = layers[rng.below(3)]
                .definition()
                .and_then(|definition| definition.recurrence())
                .unwrap();
            let runner = settings.build(&mut Builder::new(
                engine,
                &[Shape::new([batch, steps, 1])?],
                vec![],
            ))?;
            let mask = rng
                .flip()
                .then(|| rng.tensor(engine, &[batch, steps]).greater(-0.3))
                .transpose()?;
            let mut shapes = vec![
                vec![batch, steps, settings.cell.gates() * units],
                vec![units],
            ];
            shapes.resize(
                2 + if rng.flip() { settings.states() } else { 0 },
                vec![batch, units],
            );
            let mut variables = shapes
                .iter()
                .map(|shape| Variable::new(&rng.tensor(engine, shape)))
                .try_vec()?;
            variables.push(runner.recurrent.clone());
            let weights = [
                rng.tensor(engine, &[batch, steps, units]),
                rng.tensor(engine, &[batch, units]),
            ];

            let results = |fused: bool| {
                let mut states = None;
                let (_, gradients) = engine.partial_gradients(&variables, || {
                    let values = variables[..shapes.len()]
                        .iter()
                        .map(Variable::value)
                        .try_vec()?;
                    let bias = (settings.cell == Cell::Gru).then(|| values[1].clone());
                    let first = values[2..].to_vec();
                    let (all, last) = if fused {
                        runner.fused(&values[0], &first, &mask, bias)
                    } else {
                        runner.scanned(&values[0], first, &mask, bias, None)
                    }?;
                    states.insert(all).mul(&weights[0])?.sum()?
                        + last[last.len() - 1].mul(&weights[1])?.sum()?
                })?;
                Ok::<Vec<_>, crate::Error>(
                    gradients.into_iter().chain([states]).flatten().collect(),
                )
            };
            let fused = results(true)?;
            let unrolled = results(false)?;
            assert_eq!(fused.len(), unrolled.len());
            for (which, (fused, unrolled)) in fused.iter().zip(&unrolled).enumerate() {
                assert_close(
                    fused,
                    &values(unrolled),
                    2e-5,
                    (settings.cell, &shapes, which),
                );
            }
            Ok(fused)
        });
    }
}
