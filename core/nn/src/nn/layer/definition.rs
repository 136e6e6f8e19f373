//! What a kind of layer has to provide, and what it is given to work with.

use alloc::{boxed::Box, vec, vec::Vec};
use core::{cell::RefCell, ops::RangeInclusive};

use crate::{
    DType, Engine, OPEN, RandomStream, Result, Shape, Spec, Tensor, Variable,
    config::Described,
    ext::EngineExt,
    nn::{Initializer, Layer, Regularizer, layers::Recurrence},
};

/// A kind of layer: its options, and how to build it for an input.
pub(in crate::nn) trait Definition: Described {
    /// Declares the weights, and returns the forward pass that uses them.
    fn build(&self, layer: &mut Builder) -> Result<Forward>;

    fn takes(&self) -> Takes {
        Takes::Inputs(1..=1)
    }

    /// Whether it takes an input's mask into account even when its output has none.
    fn consumes_mask(&self) -> bool {
        !matches!(self.takes(), Takes::Inputs(_))
    }

    /// The layer that this one wraps.
    fn inner(&self) -> Option<&Layer> {
        None
    }

    /// Its settings, if it is recurrent.
    fn recurrence(&self) -> Option<Recurrence> {
        None
    }

    /// The values that it learns from data without training, one for each weight.
    fn adapted(&self, _data: &Tensor) -> Result<Vec<Tensor>> {
        bail!(
            Argument,
            "a {} layer has nothing to adapt",
            self.class().name;
            "adapt is for Normalization"
        )
    }
}

/// What a layer may be applied to.
#[derive(PartialEq)]
pub(in crate::nn) enum Takes {
    Inputs(RangeInclusive<usize>),
    /// A sequence, with a mask and this many initial states if the caller likes.
    Sequence {
        states: usize,
    },
    /// A query, a value and perhaps a key, with the options of attention.
    Attention,
}

pub(in crate::nn) type Forward = Box<dyn Fn(&Call) -> Result<Vec<Tensor>>>;

/// A forward pass from one tensor to one, whose steps no longer match the input's mask.
pub(in crate::nn) fn unmasked(
    forward: impl Fn(&Tensor, &Call) -> Result<Tensor> + 'static,
) -> Result<Forward> {
    Ok(one_to_one(Box::new(forward), false))
}

/// A forward pass from one tensor to one, which hands on the input's mask.
pub(in crate::nn) fn stepwise(
    forward: impl Fn(&Tensor, &Call) -> Result<Tensor> + 'static,
) -> Result<Forward> {
    Ok(one_to_one(Box::new(forward), true))
}

type OneToOne = dyn Fn(&Tensor, &Call) -> Result<Tensor>;

fn one_to_one(forward: Box<OneToOne>, keeps_mask: bool) -> Forward {
    Box::new(move |call| {
        let x = &call.inputs[0];
        Ok(vec![
            forward(x, call)?.with_mask(x.mask().filter(|_| keeps_mask)),
        ])
    })
}

/// One forward pass of one layer.
pub(in crate::nn) struct Call<'a> {
    pub inputs: &'a [Tensor],
    /// One that the caller gave, rather than one that came with an input.
    pub mask: Option<&'a Tensor>,
    pub switches: Switches,
    pub frozen: bool,
    pub context: Context<'a>,
}

/// What holds for a whole model's forward pass.
#[derive(Clone, Copy, Default)]
pub(crate) struct Context<'a> {
    pub training: bool,
    /// Where the terms of `add_loss` go, if anyone wants them.
    pub losses: Option<&'a RefCell<Vec<Tensor>>>,
    /// Under data parallelism, which inputs have only this rank's rows. By default all do.
    pub sharded: Option<&'a [bool]>,
}

/// The options of an application that are not tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Switches {
    /// Overrides the model's mode.
    pub training: Option<bool>,
    /// Whether the last input is a mask.
    pub has_mask: bool,
    pub causal: bool,
    pub scores: bool,
}

/// What a layer sees while it is built. What it asks of its inputs is checked on every later call.
pub(in crate::nn) struct Builder {
    pub engine: Engine,
    /// The shapes of the inputs, and of the first alone. They may have open sizes.
    pub inputs: Vec<Shape>,
    pub input: Shape,
    fixed_rank: bool,
    /// An input, and one of its axes counted from the end.
    fixed_axes: Vec<(usize, usize)>,
    pub weights: Vec<Weight>,
    /// Stored variables to use instead of new ones, the next one last.
    pub stored: Vec<Variable>,
}

#[derive(Clone)]
pub(in crate::nn) struct Weight {
    pub name: &'static str,
    pub variable: Variable,
    pub role: Role,
}

#[derive(Clone)]
pub(in crate::nn) enum Role {
    /// Changed by training.
    Trained(Option<Regularizer>),
    /// Changed by the layer itself, such as a moving average.
    Statistic,
    /// Stored with the model, but not one of Keras's weights.
    Hidden,
}

impl Builder {
    pub fn new(engine: &Engine, inputs: &[Shape], stored: Vec<Variable>) -> Self {
        Self {
            engine: engine.clone(),
            input: inputs[0],
            inputs: inputs.into(),
            fixed_rank: false,
            fixed_axes: Vec::new(),
            weights: Vec::new(),
            stored,
        }
    }

    /// Requires the input to have exactly these axes.
    pub fn expect_axes(&mut self, axes: &[&str]) -> Result<()> {
        ensure!(
            self.input.rank() == axes.len(),
            Shape,
            "the input must have shape [{}], not {}",
            axes.join(", "),
            self.input
        );
        self.fix_rank();
        Ok(())
    }

    /// Requires a sequence for one spatial axis, and an image for two.
    pub fn expect_spatial(&mut self, axes: usize) -> Result<()> {
        self.expect_axes(if axes == 1 {
            &["batch", "steps", "channels"]
        } else {
            &["batch", "height", "width", "channels"]
        })
    }

    /// Requires later inputs to have as many axes as this one.
    pub fn fix_rank(&mut self) {
        self.fixed_rank = true;
    }

    /// The size of an axis of the first input that the weights depend on.
    pub fn size_of(&mut self, axis: isize) -> Result<usize> {
        self.size_in(0, axis)
    }

    pub fn size_in(&mut self, input: usize, axis: isize) -> Result<usize> {
        let shape = self.inputs[input];
        let at = shape.axis(axis)?;
        ensure!(
            at > 0,
            Shape,
            "the input must be a batch of samples, but it has shape {shape}";
            "the first axis counts the samples; expand_dims adds an axis"
        );
        ensure!(
            shape[at] != OPEN && shape[at] > 0,
            Shape,
            "axis {axis} of the input {shape} must have a known size";
            "give that size in the Input"
        );
        self.fixed_axes.push((input, shape.rank() - at));
        Ok(shape[at])
    }

    /// A weight that training changes. It takes no memory until it is first used.
    pub fn weight(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
        regularizer: &Option<Regularizer>,
    ) -> Result<Variable> {
        let variable = initializer.variable(&self.engine, Spec::new(shape, DType::F32)?)?;
        self.add(name, variable, Role::Trained(regularizer.clone()))
    }

    pub fn statistic(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
    ) -> Result<Variable> {
        let variable = initializer.variable(&self.engine, Spec::new(shape, DType::F32)?)?;
        self.add(name, variable, Role::Statistic)
    }

    /// Random numbers for the forward pass, from `seed` or else from the engine's.
    pub fn random_stream(&mut self, seed: Option<u64>) -> Result<RandomStream> {
        let stream = RandomStream::new(
            &self.engine,
            seed.unwrap_or_else(|| self.engine.next_seed()),
        );
        RandomStream::from_state(self.add("random state", stream.state().clone(), Role::Hidden)?)
    }

    pub fn add(&mut self, name: &'static str, new: Variable, role: Role) -> Result<Variable> {
        let needed = new.spec();
        let variable = self.stored.pop().unwrap_or(new);
        ensure!(
            variable.spec() == needed,
            Shape,
            "its {name} must be {needed}, but the stored one is {}",
            variable.spec()
        );
        self.weights.push(Weight {
            name,
            variable: variable.clone(),
            role,
        });
        Ok(variable)
    }

    pub fn check(&self, inputs: &[Tensor]) -> Result<()> {
        inputs
            .iter()
            .try_for_each(|input| self.engine.check_owns(input.engine()))?;
        let from_end =
            |shape: Shape, back: usize| shape.rank().checked_sub(back).map(|axis| shape[axis]);
        let differs = |&&(input, back): &&(usize, usize)| {
            inputs.get(input).is_some_and(|given| {
                from_end(self.inputs[input], back) != from_end(given.shape(), back)
            })
        };
        let wrong_rank = (self.fixed_rank && self.input.rank() != inputs[0].rank()).then_some(0);
        let Some(input) = wrong_rank.or(self
            .fixed_axes
            .iter()
            .find(differs)
            .map(|&(input, _)| input))
        else {
            return Ok(());
        };
        bail!(
            Shape,
            "it was built for inputs like {}, but got {}",
            self.inputs[input],
            inputs[input].shape();
            "a layer keeps the weights of its first use; make a new layer for other sizes"
        )
    }
}
