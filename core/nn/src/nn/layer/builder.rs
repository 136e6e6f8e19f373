//! Building a layer: the shapes that it is given, and the weights that it declares.

use alloc::{borrow::Cow, rc::Rc, string::String, vec::Vec};

use super::kernel::Kernel;
use crate::{
    DType, Engine, OPEN, RandomStream, Result, Shape, Spec, Tensor, Variable,
    config::{Given, Setting, Value},
    ext::{EngineExt, VariableExt},
    nn::{Constraint, Initializer, Layer, Regularizer, initializers::GlorotUniform},
};

/// What a layer sees while it is built. What it asks of its inputs is checked on every later call.
#[derive(Clone)]
pub struct Builder {
    pub(in crate::nn) engine: Engine,
    /// The shapes of the inputs, and of the first alone. They may have open sizes.
    pub(in crate::nn) inputs: Vec<Shape>,
    pub(in crate::nn) input: Shape,
    fixed_rank: bool,
    /// An input, and one of its axes counted from the end.
    fixed_axes: Vec<(usize, usize)>,
    pub(in crate::nn) weights: Vec<OwnWeight>,
    /// Those of them that LoRA can adapt.
    pub(in crate::nn) kernels: Vec<Kernel>,
    pub(in crate::nn) kernel_dtype: DType,
    /// What [`add_weight`](Self::add_weight) was given.
    pub(in crate::nn) declared: Vec<Weight>,
    /// The layers that serve as its activations.
    pub(in crate::nn) activations: Vec<Layer>,
    /// Stored variables to use instead of new ones, the next one last.
    stored: Vec<Variable>,
}

/// A weight for [`Builder::add_weight`] to make.
#[derive(Clone, Debug)]
#[must_use]
pub struct Weight {
    name: String,
    shape: Vec<usize>,
    initializer: Initializer,
    regularizer: Option<Regularizer>,
    constraint: Option<Constraint>,
    trainable: bool,
}

impl Weight {
    /// A `float32` weight that training changes, which starts as [`GlorotUniform`].
    pub fn new(name: &str, shape: impl AsRef<[usize]>) -> Self {
        Self {
            name: name.into(),
            shape: shape.as_ref().into(),
            initializer: GlorotUniform::new().into(),
            regularizer: None,
            constraint: None,
            trainable: true,
        }
    }

    /// Sets its first values.
    pub fn initializer(mut self, initializer: impl Given<Initializer>) -> Self {
        self.initializer = initializer.into_setting();
        self
    }

    /// Sets a penalty on it.
    pub fn regularizer(mut self, regularizer: impl Given<Option<Regularizer>>) -> Self {
        self.regularizer = regularizer.into_setting();
        self
    }

    /// Sets what an optimizer does to it after each step.
    pub fn constraint(mut self, constraint: impl Given<Option<Constraint>>) -> Self {
        self.constraint = constraint.into_setting();
        self
    }

    /// With `false`, it is state that only the layer itself changes.
    pub fn trainable(mut self, trainable: bool) -> Self {
        self.trainable = trainable;
        self
    }
}

impl Setting for Weight {
    fn from_value(value: &Value) -> Result<Self> {
        Ok(Self {
            name: value.field("name")?,
            shape: value.field("shape")?,
            initializer: value.field("initializer")?,
            regularizer: value.field("regularizer")?,
            constraint: value.field("constraint")?,
            trainable: value.field("trainable")?,
        })
    }

    fn to_value(&self) -> Value {
        Value::map([
            ("name", self.name.to_value()),
            ("shape", self.shape.to_value()),
            ("initializer", self.initializer.to_value()),
            ("regularizer", self.regularizer.to_value()),
            ("constraint", self.constraint.to_value()),
            ("trainable", self.trainable.to_value()),
        ])
    }
}

/// A variable that a layer has declared.
#[derive(Clone)]
pub(in crate::nn) struct OwnWeight {
    pub name: Cow<'static, str>,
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
    /// The same for what a stateful layer carries from one batch to the next.
    State,
}

impl Builder {
    pub(in crate::nn) fn new(engine: &Engine, inputs: &[Shape], stored: Vec<Variable>) -> Self {
        Self {
            engine: engine.clone(),
            input: inputs[0],
            inputs: inputs.into(),
            fixed_rank: false,
            fixed_axes: Vec::new(),
            weights: Vec::new(),
            kernels: Vec::new(),
            kernel_dtype: DType::F32,
            declared: Vec::new(),
            activations: Vec::new(),
            stored,
        }
    }

    /// The engine that the layer will live on.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The shape of each input, with the axis that counts the samples. Sizes may be [`OPEN`].
    pub fn input_shapes(&self) -> &[Shape] {
        &self.inputs
    }

    /// Makes a weight. It takes no memory until it is first used.
    pub fn add_weight(&mut self, weight: Weight) -> Result<Variable> {
        let Weight {
            name,
            shape,
            initializer,
            regularizer,
            constraint,
            trainable,
        } = weight.clone();
        ensure!(
            !shape.contains(&OPEN),
            Shape,
            "a weight cannot have the open shape {}",
            Shape::new(&shape)?;
            "give that size in the Input"
        );
        ensure!(
            trainable || (regularizer.is_none() && constraint.is_none()),
            Argument,
            "the weight {name:?} is not trainable, so a regularizer or a constraint would have no \
             effect"
        );
        let role = if trainable {
            Role::Trained(regularizer)
        } else {
            Role::Statistic
        };
        let variable = self.initialized(&shape, &initializer)?;
        let variable = self.add(name, variable, role)?;
        self.declared.push(weight);
        self.constrain(variable, &constraint)
    }

    /// Requires the input to have exactly these axes.
    pub(in crate::nn) fn expect_axes(&mut self, axes: &[&str]) -> Result<()> {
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

    /// Requires a sequence for one spatial axis, an image for two, and a volume for three.
    pub(in crate::nn) fn expect_spatial(&mut self, axes: usize) -> Result<()> {
        self.expect_axes(match axes {
            1 => &["batch", "steps", "channels"],
            2 => &["batch", "height", "width", "channels"],
            _ => &["batch", "depth", "height", "width", "channels"],
        })
    }

    /// Requires later inputs to have as many axes as this one.
    pub(in crate::nn) fn fix_rank(&mut self) {
        self.fixed_rank = true;
    }

    /// The size of an axis of the first input that the weights depend on. Later inputs must have it
    /// too.
    pub fn size_of(&mut self, axis: isize) -> Result<usize> {
        self.size_in(0, axis)
    }

    pub(in crate::nn) fn size_in(&mut self, input: usize, axis: isize) -> Result<usize> {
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

    /// [`add_weight`](Self::add_weight) for a stock layer, whose options describe the weight.
    pub(in crate::nn) fn weight(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
        regularizer: &Option<Regularizer>,
        constraint: &Option<Constraint>,
    ) -> Result<Variable> {
        let variable = self.initialized(shape, initializer)?;
        let variable = self.add(name, variable, Role::Trained(regularizer.clone()))?;
        self.constrain(variable, constraint)
    }

    /// [`weight`](Self::weight) in the type that the layer keeps its kernel in.
    pub(in crate::nn) fn matrix(
        &mut self,
        name: &'static str,
        shape: [usize; 2],
        initializer: &Initializer,
        regularizer: &Option<Regularizer>,
        constraint: &Option<Constraint>,
    ) -> Result<Variable> {
        let variable = initializer.variable(&self.engine, Spec::new(shape, self.kernel_dtype)?)?;
        let variable = self.add(name, variable, Role::Trained(regularizer.clone()))?;
        self.constrain(variable, constraint)
    }

    /// A trained weight of `shape` that starts as one of the shape `matrix` would, whose two sizes are
    /// its fan in and its fan out.
    pub(in crate::nn) fn kernel(
        &mut self,
        name: &'static str,
        shape: Shape,
        matrix: Shape,
        initializer: &Initializer,
        regularizer: &Option<Regularizer>,
    ) -> Result<Variable> {
        let spec = Spec::new(shape, DType::F32)?;
        let kernel = initializer.variable_as(&self.engine, spec, matrix, move |values| {
            values.reshape_to(shape)
        })?;
        self.add(name, kernel, Role::Trained(regularizer.clone()))
    }

    fn initialized(&self, shape: &[usize], initializer: &Initializer) -> Result<Variable> {
        initializer.variable(&self.engine, Spec::new(shape, DType::F32)?)
    }

    pub(in crate::nn) fn constrain(
        &self,
        variable: Variable,
        constraint: &Option<Constraint>,
    ) -> Result<Variable> {
        if let Some(constraint) = constraint.clone() {
            constraint.prepare(&variable)?;
            variable.set_constraint(Rc::new(move |value| constraint.apply(value)));
        }
        Ok(variable)
    }

    pub(in crate::nn) fn statistic(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
    ) -> Result<Variable> {
        self.add(name, self.initialized(shape, initializer)?, Role::Statistic)
    }

    /// Random numbers for the forward pass, from `seed` or else from the engine's.
    pub(in crate::nn) fn random_stream(&mut self, seed: Option<u64>) -> Result<RandomStream> {
        let stream = RandomStream::new(
            &self.engine,
            seed.unwrap_or_else(|| self.engine.next_seed()),
        );
        RandomStream::from_state(self.add("random state", stream.state().clone(), Role::Hidden)?)
    }

    pub(in crate::nn) fn add(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        new: Variable,
        role: Role,
    ) -> Result<Variable> {
        self.add_named(name.into(), new, role)
    }

    fn add_named(
        &mut self,
        name: Cow<'static, str>,
        new: Variable,
        role: Role,
    ) -> Result<Variable> {
        let needed = new.spec();
        let variable = self.stored.pop().unwrap_or(new);
        ensure!(
            variable.spec() == needed,
            Shape,
            "its {name} must be {needed}, but the stored one is {}",
            variable.spec()
        );
        if let Role::Trained(Some(regularizer)) = &role {
            regularizer.prepare(&variable)?;
        }
        variable.set_trainable(matches!(role, Role::Trained(_)));
        self.weights.push(OwnWeight {
            name,
            variable: variable.clone(),
            role,
        });
        Ok(variable)
    }

    pub(in crate::nn) fn check(&self, inputs: &[Tensor]) -> Result<()> {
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
