//! Models: layers joined between an input and an output.

pub(super) mod graph;
mod kept;
pub(super) mod network;
pub(super) mod predictor;
pub(super) mod snapshot;
mod summary;

use alloc::{format, rc::Rc, string::String, vec, vec::Vec};
use core::ops::Deref;

use graph::{Ends, Graph};
use network::{Kind, Network, PaddingMask};

use super::{
    Layer,
    layer::{Body, LayerCall},
};
use crate::{
    DType, Engine, OPEN, Result, Shape, Spec, Tensor,
    collect::TryVec,
    config::{Function, Given, nearest},
    ext::EngineExt,
    op::TensorType,
    program,
};

/// Layers joined between an input and an output, with its optimizer's state once it is compiled.
///
/// A model is a [`Layer`] and derefs to one. Clones are handles to the same model, and all of its
/// memory is freed with the last of them.
///
/// ```
/// # use nnscript_nn::prelude::*;
/// let x = Engine::cpu().input([8], DType::F32)?;
/// let hidden = Layer::from(Dense::new(8).activation(Relu)).apply(&x)?;
/// let residual = Model::new(&x, &hidden.add(&x)?)?;
/// assert_eq!(residual.count_params(), 72);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Model(pub(in crate::nn) Layer);

impl Layer {
    /// The model that this layer is, if it is one.
    pub fn as_model(&self) -> Option<Model> {
        matches!(self.0.body, Body::Network(_)).then(|| Model(self.clone()))
    }

    /// A custom layer. `function` is called once, on stand-ins for the first inputs, and then let
    /// go: the layer is the operations that it asked for. Any
    /// [`Variable`](nnscript_engine::Variable) that it uses becomes a weight, and any random
    /// numbers are drawn anew at each call. Assigning to a variable is an error, and so is reading
    /// a value. Sizes that may be open come from [`Tensor::size_of`].
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// let engine = Engine::cpu();
    /// let gain = Variable::new(&engine.scalar(0.0)?)?;
    /// let scale = Layer::lambda(&engine, move |x| Ok(vec![x[0].mul(gain.value()?.exp()?)?]));
    /// assert_eq!(Model::sequential(&engine, [3]).add(scale).build()?.count_params(), 1);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn lambda(
        engine: &Engine,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'static,
    ) -> Self {
        Model::of_function(engine, Kind::Lambda, Rc::new(function)).0
    }

    /// A custom loss or metric: a function of targets and outputs.
    pub(crate) fn objective(engine: &Engine, function: Rc<Function>) -> Self {
        Model::of_function(engine, Kind::Objective, function).0
    }
}

impl Model {
    /// Starts a stack of layers for `float32` samples of the given shape.
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// let model = Model::sequential(&Engine::cpu(), [8, 8, 1])
    ///     .add(Conv2D::new(4, 3).activation(Relu))
    ///     .add(GlobalAveragePooling2D::new())
    ///     .build()?;
    /// assert_eq!(model.outputs()[0].shape(), [OPEN, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sequential(engine: &Engine, input_shape: impl AsRef<[usize]>) -> Sequential {
        let model = Self::empty(engine);
        Sequential(
            engine
                .input(input_shape, DType::F32)
                .and_then(|input| model.set_input(&input))
                .map(|()| model),
        )
    }

    /// A sequential model with no layers. It takes the shape of its input from
    /// [`set_input`](Self::set_input), its first layer's `input_shape`, or the first data that it
    /// sees.
    pub fn empty(engine: &Engine) -> Self {
        Self::of_kind(engine, Kind::Sequential)
    }

    pub(in crate::nn) fn of_kind(engine: &Engine, kind: Kind) -> Self {
        Self(Layer::with_body(Body::Network(
            Network::new(engine, kind).into(),
        )))
    }

    fn of_function(engine: &Engine, kind: Kind, function: Rc<Function>) -> Self {
        let model = Self::of_kind(engine, kind);
        model.network().function.replace(Some(function));
        model
    }

    /// The model that computes `output` from `input`, which comes from [`Engine::input`].
    pub fn new(input: &Tensor, output: &Tensor) -> Result<Self> {
        Self::joining(core::slice::from_ref(input), core::slice::from_ref(output))
    }

    /// The model that computes several outputs from several inputs.
    pub fn joining(inputs: &[Tensor], outputs: &[Tensor]) -> Result<Self> {
        ensure!(
            !inputs.is_empty() && !outputs.is_empty(),
            Argument,
            "a model needs at least one input and one output"
        );
        let model = Self::of_kind(inputs[0].engine(), Kind::Functional);
        let symbol = |tensor: &Tensor| {
            model.engine().check_owns(tensor.engine())?;
            ensure!(
                tensor.is_symbolic(),
                Argument,
                "a model goes from Inputs to tensors computed from them, not between tensors with \
                 values";
                "start from Input(shape), and apply layers to that"
            );
            Ok(program::as_output(tensor)?.expect("a symbol is no constant"))
        };
        let [inputs, outputs] =
            [inputs, outputs].map(|tensors| tensors.iter().map(symbol).try_vec());
        let ends = Ends::new(inputs?, outputs?);
        for (index, input) in ends.inputs.iter().enumerate() {
            ensure!(
                !ends.inputs[..index]
                    .iter()
                    .any(|other| program::is_same_symbol(other, input)),
                Argument,
                "input {index} is listed twice"
            );
        }
        model.network().connect(ends, &[])?;
        model.check_nesting()?;
        Ok(model)
    }

    pub(in crate::nn) fn network(&self) -> &Network {
        match &self.0.0.body {
            Body::Network(network) => network,
            Body::Single { .. } => unreachable!("a model is only ever made around a network"),
        }
    }

    /// Starts an [empty](Self::empty) model from `input`, which comes from [`Engine::input`].
    pub fn set_input(&self, input: &Tensor) -> Result<()> {
        let network = self.network();
        network.engine.check_owns(input.engine())?;
        ensure!(
            program::is_input(input),
            Argument,
            "a sequential model starts with an Input or a layer, not with {input:?}"
        );
        ensure!(
            network.kind == Kind::Sequential
                && network.ends().is_none()
                && network.layers().is_empty(),
            Argument,
            "an Input can only come first in a sequential model, and only once"
        );
        network.stack_on(core::slice::from_ref(input))
    }

    /// Puts a layer on top of a sequential model.
    pub fn add(&self, layer: impl Into<Layer>) -> Result<()> {
        let layer = layer.into();
        let network = self.network();
        ensure!(
            network.kind == Kind::Sequential,
            Argument,
            "layers can be added only to a sequential model";
            "apply the layer to the output, and make a new Model"
        );
        ensure!(
            !layer.flatten().contains(self),
            Argument,
            "a model cannot contain itself"
        );
        layer.check_nesting()?;
        let name = network.members.borrow_mut().name_for(&layer, &[])?;
        let mut ends = network.ends();
        let own_input = || layer.as_model()?.input().map(|input| input.spec());
        let stated = layer
            .0
            .input_shape
            .get()
            .map(|shape| shape.splice(0..0, &[OPEN]))
            .transpose()?;
        match (
            &ends,
            stated
                .map(|shape| Spec {
                    shape,
                    dtype: DType::F32,
                })
                .or_else(own_input),
        ) {
            (None, Some(Spec { shape, dtype })) if network.layers().is_empty() => {
                let inputs = vec![network.engine.input(&shape[1..], dtype)?];
                ends = Some(Ends::new(inputs.clone(), inputs));
            }
            (Some(ends), Some(Spec { shape, .. })) if stated.is_some() => {
                let given = ends.outputs[0].spec().shape;
                let agree = |(&a, &b): (&usize, &usize)| a == b || a == OPEN || b == OPEN;
                ensure!(
                    shape.rank() == given.rank() && shape.iter().zip(&*given).all(agree),
                    Shape,
                    "layer {name:?} has input_shape {}, but the model gives it batches of shape \
                     {given}",
                    Shape::new(&shape[1..])?;
                    "only the first layer needs an input_shape"
                );
            }
            _ => {}
        }
        layer.offer_name(&name);
        if let Some(Ends { outputs, .. }) = &mut ends {
            let output = layer.apply(&outputs[0])?;
            ensure!(
                !layer.flatten().contains(self),
                Argument,
                "a model cannot contain itself"
            );
            *outputs = vec![output];
        }
        network.members.borrow_mut().push(name, &layer);
        network.set_ends(ends);
        Ok(())
    }

    /// Adds the sum of `term`, which follows from the model's inputs or its weights, to the loss of
    /// every `fit` and `evaluate`.
    pub fn add_loss(&self, term: &Tensor) -> Result<()> {
        self.engine().check_owns(term.engine())?;
        let Some(term) = program::as_output(term)? else {
            bail!(
                Argument,
                "add_loss was given a constant";
                "compute the term from the model's Input or from its weights"
            );
        };
        self.network().graph()?;
        let mut ends = self
            .network()
            .ends()
            .expect("a model that has a graph has ends");
        ends.losses.push(term);
        let uses = Graph::new(&ends, &[])?.layers();
        ensure!(
            uses.iter().all(|(layer, _)| !layer.flatten().contains(self)),
            Argument,
            "a model cannot contain itself";
            "compute the term from model.output, not from model.apply"
        );
        self.network().connect(ends, &[])
    }

    /// The engine that it lives on.
    pub fn engine(&self) -> &Engine {
        &self.network().engine
    }

    /// Its inputs, once they are known.
    pub fn inputs(&self) -> Vec<Tensor> {
        self.network().tensors(|ends| &ends.inputs)
    }

    /// The name of each input, if it was [given one](Engine::input_with).
    pub fn input_names(&self) -> Vec<Option<String>> {
        self.inputs()
            .iter()
            .map(|input| program::input_name(input).map(|name| (*name).into()))
            .collect()
    }

    /// The same, where data is to be matched to them by name.
    pub(crate) fn require_input_names(&self) -> Result<Vec<String>> {
        let names: Option<Vec<_>> = self.input_names().into_iter().collect();
        names.filter(|names| !names.is_empty()).ok_or_else(|| {
            error!(
                Argument,
                "the data has named inputs, but not every input of the model has a name";
                "write Input(shape, #{{ name: .. }}), or give the inputs as an array"
            )
        })
    }

    /// Lets data leave out the input at `index`, which is then filled with `value` in the shape of the first.
    pub fn set_input_default(&self, index: usize, value: f64) -> Result<()> {
        let inputs = self.inputs();
        let is_like_first =
            |input: &Tensor| input.shape() == inputs[0].shape() && input.dtype() != DType::String;
        ensure!(
            index > 0 && inputs.get(index).is_some_and(is_like_first),
            Argument,
            "input {index} can have no default";
            "it must be a later input of numbers, with the shape of the first"
        );
        self.network()
            .input_defaults
            .borrow_mut()
            .insert(index, value);
        self.network().revise();
        Ok(())
    }

    /// Declares that the input at `index` is zero where a step is padding, and that padding at the end of a row
    /// changes no other step's output. Batches are then cut or padded to about their own longest row, but never
    /// padded past `max_length`.
    pub fn set_padding_mask(&self, index: usize, max_length: usize) -> Result<()> {
        let inputs = self.inputs();
        let is_sequence = |input: &Tensor| {
            input.shape().get(1..) == Some(&[OPEN]) && input.dtype() != DType::String
        };
        ensure!(
            index < inputs.len() && inputs.iter().all(is_sequence),
            Argument,
            "input {index} cannot be a padding mask";
            "every input must have a number for each step, and any number of steps"
        );
        self.network().padding_mask.set(Some(PaddingMask {
            input: index,
            max_length,
        }));
        self.network().revise();
        Ok(())
    }

    pub(crate) fn padding_mask(&self) -> Option<PaddingMask> {
        self.network().padding_mask.get()
    }

    /// What stands in for an input that is left out beside `first`, if it may be.
    pub(crate) fn default_input(&self, index: usize, first: &Tensor) -> Option<Result<Tensor>> {
        self.network().default_input(index, first)
    }

    /// The number of samples that each batch must have, if an input says.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.inputs()
            .iter()
            .find_map(|input| input.shape().first().copied().filter(|&size| size != OPEN))
    }

    /// Whether it was traced from a function, and so is a model only on the inside.
    pub(crate) fn is_function(&self) -> bool {
        matches!(self.network().kind, Kind::Lambda | Kind::Objective)
    }

    /// Its outputs, once its inputs are known.
    pub fn outputs(&self) -> Vec<Tensor> {
        self.network().tensors(|ends| &ends.outputs)
    }

    /// Its input, if it has exactly one.
    pub fn input(&self) -> Option<Tensor> {
        <[_; 1]>::try_from(self.inputs()).ok().map(|[input]| input)
    }

    /// Its output, if it has exactly one.
    pub fn output(&self) -> Option<Tensor> {
        <[_; 1]>::try_from(self.outputs())
            .ok()
            .map(|[output]| output)
    }

    /// What logs call each output: the name of the layer that makes it, or else `output_1` and so
    /// on.
    pub fn output_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for (index, output) in self.outputs().iter().enumerate() {
            let name = match program::step_of(output).and_then(LayerCall::of) {
                Some(call) => self.network().name_of(&call.layer),
                None => "output".into(),
            };
            names.push(if name == "output" || names.contains(&name) {
                format!("{name}_{}", index + 1)
            } else {
                name
            });
        }
        names
    }

    /// Its layers in Keras's order. As there, a functional model's list starts with an
    /// `InputLayer`.
    pub fn layers(&self) -> Vec<Layer> {
        self.network().layers()
    }

    /// The layer that has `name` in this model.
    pub fn get_layer(&self, name: &str) -> Result<Layer> {
        let members = self.network().members.borrow();
        let Some(layer) = members.get(name) else {
            let names: Vec<_> = members.layers.iter().map(|(name, _)| &**name).collect();
            let help = nearest(name, names.iter().copied()).map_or_else(
                || format!("its layers are {names:?}"),
                |near| format!("did you mean {near:?}?"),
            );
            bail!(Argument, "the model has no layer named {name:?}"; "{help}");
        };
        Ok(layer.clone())
    }

    /// Declares the weights for batches like `inputs`, and checks what only the whole model shows.
    pub(crate) fn prepare(&self, inputs: &[Spec]) -> Result<()> {
        if self.is_step() {
            return Ok(());
        }
        self.check_nesting()?;
        let types = inputs.iter().copied().map(TensorType::of_input).try_vec()?;
        self.network().build(self.engine(), &types)?;
        if let Some(index) = self.network().graph()?.unused_input()
            && self.network().kind == Kind::Functional
        {
            bail!(
                Argument,
                "nothing in the model uses its input {index}";
                "connect it or leave it out"
            );
        }
        Ok(())
    }
}

impl Deref for Model {
    type Target = Layer;

    fn deref(&self) -> &Layer {
        &self.0
    }
}

impl From<Model> for Layer {
    fn from(model: Model) -> Self {
        model.0
    }
}

impl From<&Model> for Layer {
    fn from(model: &Model) -> Self {
        model.0.clone()
    }
}

impl Given<Layer> for Model {
    fn into_setting(self) -> Layer {
        self.0
    }
}

/// A sequential model in the making, from [`Model::sequential`]. The first error waits for
/// [`build`](Self::build).
#[derive(Debug)]
#[must_use]
pub struct Sequential(Result<Model>);

impl Sequential {
    /// Puts a layer on top.
    #[allow(clippy::should_implement_trait)]
    pub fn add(self, layer: impl Into<Layer>) -> Self {
        Self(self.0.and_then(|model| model.add(layer).map(|()| model)))
    }

    /// The model. Its weights take no memory until they are first used.
    pub fn build(self) -> Result<Model> {
        self.0
    }
}
