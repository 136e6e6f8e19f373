//! The layer handle, and what a kind of layer has to provide.

use alloc::{
    boxed::Box,
    collections::BTreeSet,
    format,
    rc::Rc,
    string::{String, ToString},
    vec,
    vec::Vec,
};
use core::{
    cell::{Cell, RefCell},
    fmt,
};

use super::{Initializer, Model, layers, model::Network, symbol};
use crate::{
    DType, Engine, OPEN, Result, Shape, Spec, Tensor, Variable,
    config::{Args, Class, Described, Family, Parameter, Setting, Value},
    order::sorted_by,
};

/// A kind of layer: its options, and how to build it for an input.
pub(super) trait Definition: Described {
    /// Declares the weights, and returns the forward pass that uses them.
    fn build(&self, layer: &mut Builder) -> Result<Forward>;

    /// The layer that this one wraps.
    fn inner(&self) -> Option<&Layer> {
        None
    }
}

pub(super) type Forward = Box<dyn Fn(&Tensor, Mode) -> Result<Tensor>>;

#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub training: bool,
    pub frozen: bool,
}

/// What a layer sees while it is built. What it asks of the input is checked on every later call.
pub(super) struct Builder {
    pub engine: Engine,
    /// May have open sizes.
    pub input: Shape,
    fixed_rank: bool,
    /// Counted from the end.
    fixed_axes: Vec<usize>,
    weights: Vec<Weight>,
}

pub(super) struct Weight {
    name: &'static str,
    variable: Variable,
    trainable: bool,
}

impl Builder {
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

    /// Requires later inputs to have as many axes as this one.
    pub fn fix_rank(&mut self) {
        self.fixed_rank = true;
    }

    /// The size of an axis that the weights depend on.
    pub fn size_of(&mut self, axis: isize) -> Result<usize> {
        let (input, at) = (self.input, self.input.axis(axis)?);
        ensure!(at > 0, Shape, "the input must be a batch of samples, but it has shape {input}";
            "the first axis counts the samples; expand_dims adds an axis");
        ensure!(input[at] != OPEN && input[at] > 0, Shape, "axis {axis} of the input {input} must have a known size";
            "give that size in the Input");
        self.fixed_axes.push(input.rank() - at);
        Ok(input[at])
    }

    /// A weight that training changes. It takes no memory until it is first used.
    pub fn weight(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
    ) -> Result<Variable> {
        let variable = initializer.variable(&self.engine, Spec::new(shape, DType::F32)?)?;
        Ok(self.add(name, variable, true))
    }

    /// A weight that the layer changes itself, such as a moving average.
    pub fn statistic(
        &mut self,
        name: &'static str,
        shape: &[usize],
        initializer: &Initializer,
    ) -> Result<Variable> {
        let variable = initializer.variable(&self.engine, Spec::new(shape, DType::F32)?)?;
        Ok(self.add(name, variable, false))
    }

    pub fn add(&mut self, name: &'static str, variable: Variable, trainable: bool) -> Variable {
        self.weights.push(Weight { name, variable: variable.clone(), trainable });
        variable
    }

    fn check(&self, x: &Tensor) -> Result<()> {
        self.engine.check_owns(x.engine())?;
        let (built, given) = (self.input, x.shape());
        let from_end = |shape: &Shape, back: usize| shape.rank().checked_sub(back).map(|axis| shape[axis]);
        let same_sizes = self.fixed_axes.iter().all(|&back| from_end(&built, back) == from_end(&given, back));
        ensure!(same_sizes && (!self.fixed_rank || built.rank() == given.rank()), Shape,
            "it was built for inputs like {built}, but got {given}";
            "a layer keeps the weights of its first use; make a new layer for other sizes");
        Ok(())
    }
}

/// A layer, with its weights once it has seen an input. Clones are handles to the same layer, so
/// one that is applied twice shares its weights.
///
/// Any options struct, such as [`Dense`](super::Dense), converts into one, and so does a [`Model`].
#[derive(Clone)]
pub struct Layer(pub(super) Rc<State>);

pub(super) struct State {
    /// With whether the user chose it.
    name: RefCell<Option<(String, bool)>>,
    trainable: Cell<bool>,
    /// The samples that it expects as the first layer of a sequential model.
    pub input_shape: Cell<Option<Shape>>,
    pub body: Body,
}

pub(super) enum Body {
    Single { definition: Box<dyn Definition>, built: RefCell<Option<Rc<(Builder, Forward)>>> },
    Network(Network),
}

/// Layers may wrap or contain each other this deep, which bounds the recursion of a forward pass.
const MAX_NESTING: usize = 32;

impl Layer {
    pub(super) fn of(definition: impl Definition + 'static) -> Self {
        Self::with_body(Body::Single { definition: Box::new(definition), built: RefCell::default() })
    }

    pub(super) fn with_body(body: Body) -> Self {
        Self(Rc::new(State {
            name: RefCell::default(),
            trainable: Cell::new(true),
            input_shape: Cell::default(),
            body,
        }))
    }

    /// Keras's name for its kind, such as `Dense`.
    pub fn class_name(&self) -> &'static str {
        match &self.0.body {
            Body::Single { definition, .. } => definition.class().name,
            Body::Network(network) => network.class_name(),
        }
    }

    /// The name that it was given, or else one such as `dense_1` from the first model that it joined.
    pub fn name(&self) -> String {
        self.0.name.borrow().as_ref().map_or_else(|| snake_case(self.class_name()), |(name, _)| name.clone())
    }

    pub(super) fn chosen_name(&self) -> Option<String> {
        self.0.name.borrow().clone().and_then(|(name, chosen)| chosen.then_some(name))
    }

    /// Takes the name that a model made up, unless it already has one.
    pub(super) fn offer_name(&self, name: &str) {
        self.0.name.borrow_mut().get_or_insert_with(|| (name.into(), false));
        self.name_weights();
    }

    fn name_weights(&self) {
        let name = self.name();
        for layer in core::iter::successors(Some(self.clone()), Self::inner) {
            for weight in layer.built().iter().flat_map(|built| &built.0.weights) {
                weight.variable.set_name(&format!("{name}/{}", weight.name));
            }
        }
    }

    /// The model that this layer is, if it is one.
    pub fn as_model(&self) -> Option<Model> {
        matches!(self.0.body, Body::Network(_)).then(|| Model(self.clone()))
    }

    /// Its output for `x`, in inference mode. Applied to a model's input, it adds itself to that model.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.call(x, None)
    }

    /// [`apply`](Self::apply) with dropout and batch statistics switched on or off.
    pub fn apply_in_mode(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        self.call(x, Some(training))
    }

    fn call(&self, x: &Tensor, training: Option<bool>) -> Result<Tensor> {
        self.check_nesting()?;
        if !x.is_symbolic() {
            return self.forward(x, training.unwrap_or(false));
        }
        self.build(x.engine(), x.shape()).map_err(|error| self.blame(error))?;
        symbol::apply_layer(self, x, training)
    }

    pub(crate) fn forward(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        let output = self.build(x.engine(), x.shape()).and_then(|()| match (&self.0.body, self.built()) {
            (Body::Network(network), _) => network.run(x, training),
            (_, built) => {
                let (builder, forward) = &*built.expect("the layer was just built");
                builder.check(x)?;
                forward(x, Mode { training, frozen: !self.trainable() })
            }
        });
        output.map_err(|error| self.blame(error))
    }

    fn blame(&self, error: crate::Error) -> crate::Error {
        match self.0.body {
            Body::Single { .. } => error.within(format_args!("layer {}", self.name().escape_debug())),
            Body::Network(_) => error,
        }
    }

    /// Declares the weights for batches of shape `input`, unless that has been done.
    pub(super) fn build(&self, engine: &Engine, input: Shape) -> Result<()> {
        match &self.0.body {
            Body::Network(network) => network.build(engine, input),
            Body::Single { built, .. } if built.borrow().is_some() => Ok(()),
            Body::Single { definition, built } => {
                definition.check()?;
                let mut builder = Builder {
                    engine: engine.clone(),
                    input,
                    fixed_rank: false,
                    fixed_axes: Vec::new(),
                    weights: Vec::new(),
                };
                let forward = definition.build(&mut builder)?;
                built.replace(Some(Rc::new((builder, forward))));
                self.name_weights();
                Ok(())
            }
        }
    }

    fn built(&self) -> Option<Rc<(Builder, Forward)>> {
        if let Body::Single { built, .. } = &self.0.body { built.borrow().clone() } else { None }
    }

    fn inner(&self) -> Option<Self> {
        if let Body::Single { definition, .. } = &self.0.body { definition.inner().cloned() } else { None }
    }

    fn children(&self) -> Vec<Self> {
        if let Body::Network(network) = &self.0.body {
            network.layers()
        } else {
            self.inner().into_iter().collect()
        }
    }

    fn identity(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    /// This layer and those inside it, each once, parents first.
    pub(super) fn flatten(&self) -> Vec<Self> {
        let (mut all, mut seen, mut pending) = (Vec::new(), BTreeSet::new(), vec![self.clone()]);
        while let Some(layer) = pending.pop() {
            if seen.insert(layer.identity()) {
                pending.extend(layer.children().into_iter().rev());
                all.push(layer);
            }
        }
        all
    }

    pub(super) fn check_nesting(&self) -> Result<()> {
        let mut level = self.children();
        for _ in 0..MAX_NESTING {
            level = sorted_by(level.iter().flat_map(Self::children), Self::identity);
            level.dedup();
            if level.is_empty() {
                return Ok(());
            }
        }
        bail!(Argument, "models and wrappers may be nested at most {MAX_NESTING} deep")
    }

    /// Every weight in Keras's order, with whether training changes it.
    fn all_weights(&self) -> Vec<(Variable, bool)> {
        let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
        for layer in self.flatten() {
            let own: Vec<_> = match &layer.0.body {
                Body::Network(network) => {
                    network.variables().into_iter().map(|variable| (variable, true)).collect()
                }
                _ => layer
                    .built()
                    .iter()
                    .flat_map(|built| &built.0.weights)
                    .map(|w| (w.variable.clone(), w.trainable))
                    .collect(),
            };
            let mut own = sorted_by(own, |&(_, trainable)| usize::from(!trainable));
            own.retain(|(variable, _)| seen.insert(variable.identity()));
            all.extend(
                own.into_iter().map(|(variable, trainable)| (variable, trainable && layer.trainable())),
            );
        }
        all
    }

    /// Its weights and those of the layers inside it, in Keras's order. None until it has seen an input.
    pub fn weights(&self) -> Vec<Variable> {
        self.all_weights().into_iter().map(|(variable, _)| variable).collect()
    }

    /// The weights that training changes.
    pub fn trainable_weights(&self) -> Vec<Variable> {
        self.all_weights()
            .into_iter()
            .filter_map(|(variable, trainable)| trainable.then_some(variable))
            .collect()
    }

    /// Copies of the weights.
    pub fn get_weights(&self) -> Result<Vec<Tensor>> {
        self.weights().iter().map(|weight| weight.value()?.stop_gradient()).collect()
    }

    /// Replaces the weights. If a shape is wrong, none is changed.
    pub fn set_weights(&self, values: &[Tensor]) -> Result<()> {
        let weights = self.weights();
        let shapes =
            || weights.iter().map(|weight| weight.shape().to_string()).collect::<Vec<_>>().join(", ");
        ensure!(weights.len() == values.len(), Shape, "{self:?} has {} weights, but got {}", weights.len(), values.len();
            "{}", if weights.is_empty() { "weights are made when a layer first sees an input".into() } else { format!("their shapes are {}", shapes()) });
        for (index, (weight, value)) in weights.iter().zip(values).enumerate() {
            ensure!(
                weight.shape() == value.shape(),
                Shape,
                "weight {index} is {weight:?}, but got shape {}",
                value.shape()
            );
            weight.engine().check_owns(value.engine())?;
        }
        weights.iter().zip(values).try_for_each(|(weight, value)| weight.assign(value))
    }

    /// The number of values in its weights.
    pub fn count_params(&self) -> usize {
        count(&self.weights())
    }

    /// Whether training may change its weights.
    pub fn trainable(&self) -> bool {
        self.0.trainable.get()
    }

    /// Freezes or thaws it and the layers inside it, from the next `fit` on.
    pub fn set_trainable(&self, trainable: bool) {
        self.flatten().iter().for_each(|layer| layer.0.trainable.set(trainable));
    }
}

pub(super) fn count(weights: &[Variable]) -> usize {
    weights.iter().fold(0, |total, weight| total.saturating_add(weight.shape().size()))
}

/// Keras's name for the first layer of a class: `MaxPooling2D` gives `max_pooling2d`.
pub(super) fn snake_case(class: &str) -> String {
    let mut name = String::new();
    let mut after_lowercase = false;
    for letter in class.chars() {
        name.extend((after_lowercase && letter.is_ascii_uppercase()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
        after_lowercase = letter.is_ascii_lowercase();
    }
    name
}

/// Gives a name to anything that converts into a layer.
pub trait Named: Into<Layer> {
    /// The layer, called `name` in summaries, memory reports and [`Model::get_layer`].
    fn named(self, name: &str) -> Layer {
        let layer = self.into();
        layer.0.name.replace(Some((name.into(), true)));
        layer.name_weights();
        layer
    }
}

impl<T: Into<Layer>> Named for T {}

impl From<&Self> for Layer {
    fn from(layer: &Self) -> Self {
        layer.clone()
    }
}

/// Two handles are equal when they are the same layer.
impl PartialEq for Layer {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({:?})", self.class_name(), self.name())
    }
}

impl Family for Layer {
    const NAME: &'static str = "layer";
    const CLASSES: &'static [Class] = layers::CLASSES;
    const COMMON: &'static [Parameter] = &[
        Parameter {
            name: "name",
            doc: "Its name. By default, layers are numbered within their model.",
            default: Some(|| Value::None),
        },
        Parameter {
            name: "trainable",
            doc: "Whether training changes its weights.",
            default: Some(|| Value::Bool(true)),
        },
        Parameter {
            name: "input_shape",
            doc: "The shape of a sample, for the first layer of a `Sequential` with no `Input`.",
            default: Some(|| Value::None),
        },
        Parameter {
            name: "input_dim",
            doc: "Short for `input_shape: [input_dim]`.",
            default: Some(|| Value::None),
        },
        Parameter {
            name: "dtype",
            doc: "The type of its weights, which must be `\"float32\"`.",
            default: Some(|| DType::F32.to_value()),
        },
    ];

    fn configure(&self, args: &Args) -> Result<()> {
        let class = self.class_name();
        if let Some(name) = args.optional::<Option<String>>("name")?.flatten() {
            self.named(&name);
        }
        if let Some(trainable) = args.optional("trainable")? {
            self.set_trainable(trainable);
        }
        let width = args
            .optional::<Option<usize>>("input_dim")?
            .flatten()
            .map(|width| Shape::new([width]))
            .transpose()?;
        let shape = args.optional::<Option<Shape>>("input_shape")?.flatten();
        ensure!(
            width.is_none() || shape.is_none(),
            Argument,
            "{class} was given both input_shape and input_dim"
        );
        self.0.input_shape.set(shape.or(width));
        let dtype = args.optional::<Option<DType>>("dtype")?.flatten().unwrap_or(DType::F32);
        ensure!(dtype == DType::F32, Argument, "{class} with dtype {dtype} is not implemented"; "layers compute in float32");
        self.check_nesting()
    }
}

impl Setting for Layer {
    fn from_value(value: &Value) -> Result<Self> {
        let model = || value.downcast::<Model>().map(Self::from);
        value.downcast().cloned().or_else(model).ok_or_else(|| value.unexpected("a layer"))
    }

    fn to_value(&self) -> Value {
        Value::object(self.class_name(), self.clone())
    }
}
