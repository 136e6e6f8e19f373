//! Models: layers joined between an input and an output.

use alloc::{collections::BTreeMap, format, rc::Rc, string::String, vec::Vec};
use core::{cell::RefCell, ops::Deref};

use super::{
    Layer,
    graph::Graph,
    layer::{Body, snake_case},
    layers::InputLayer,
    symbol::{Step, Symbol},
};
use crate::{
    DType, Engine, OPEN, Result, Shape, Tensor, Variable,
    config::{Given, nearest},
    train::Compiled,
};

/// Layers joined between an input and an output, with its optimizer's state once it is compiled.
///
/// A model is a [`Layer`] and derefs to one. Clones are handles to the same model, and all of its
/// memory is freed with the last of them.
///
/// ```
/// # use nnscript_core::prelude::*;
/// let x = Engine::cpu().input([8], DType::F32)?;
/// let hidden = Layer::from(Dense::new(8).activation(Relu)).apply(&x)?;
/// let residual = Model::new(&x, &hidden.add(&x)?)?;
/// assert_eq!(residual.count_params(), 72);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Model(pub(super) Layer);

pub(super) struct Network {
    engine: Engine,
    sequential: bool,
    members: RefCell<Members>,
    /// The input and the output. A sequential model lacks them until it learns its input's shape.
    ends: RefCell<Option<[Tensor; 2]>>,
    graph: RefCell<Option<Rc<Graph>>>,
    compiled: RefCell<Option<Rc<Compiled>>>,
}

/// A model's layers, each with a name that is unique within the model.
#[derive(Default)]
struct Members {
    layers: Vec<(String, Layer)>,
    by_name: BTreeMap<String, usize>,
    /// How many names have been made up for each class.
    counts: BTreeMap<&'static str, usize>,
}

impl Members {
    fn name_of(&self, layer: &Layer) -> Option<&String> {
        self.layers.iter().find(|(_, member)| member == layer).map(|(name, _)| name)
    }

    /// A name for `layer` that no other member has, nor any of `reserved`.
    fn name_for(&mut self, layer: &Layer, reserved: &[String]) -> Result<String> {
        if let Some(name) = self.name_of(layer) {
            return Ok(name.clone());
        }
        if let Some(name) = layer.chosen_name() {
            ensure!(
                !self.by_name.contains_key(&name),
                Argument,
                "two layers of one model are both named {name:?}"
            );
            return Ok(name);
        }
        let (base, count) =
            (snake_case(layer.class_name()), self.counts.entry(layer.class_name()).or_default());
        loop {
            let name = if *count == 0 { base.clone() } else { format!("{base}_{count}") };
            if !self.by_name.contains_key(&name) && !reserved.contains(&name) {
                return Ok(name);
            }
            *count += 1;
        }
    }

    fn push(&mut self, name: String, layer: &Layer) {
        layer.offer_name(&name);
        self.by_name.insert(name.clone(), self.layers.len());
        self.layers.push((name, layer.clone()));
    }
}

impl Network {
    pub fn class_name(&self) -> &'static str {
        if self.sequential { "Sequential" } else { "Functional" }
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.members.borrow().layers.iter().map(|(_, layer)| layer.clone()).collect()
    }

    pub fn name_of(&self, layer: &Layer) -> String {
        self.members.borrow().name_of(layer).cloned().unwrap_or_else(|| layer.name())
    }

    pub fn variables(&self) -> Vec<Variable> {
        self.graph().iter().flat_map(|graph| graph.variables()).cloned().collect()
    }

    /// Gives a sequential model that has no input yet one for batches like `input`.
    pub fn build(&self, engine: &Engine, input: Shape) -> Result<()> {
        self.engine.check_owns(engine)?;
        if self.ends.borrow().is_some() {
            return Ok(());
        }
        ensure!(input.rank() > 0, Shape, "a model takes a batch of samples, not a single number");
        self.connect(&engine.input(&input[1..], DType::F32)?)
    }

    fn connect(&self, input: &Tensor) -> Result<()> {
        let output = self.layers().iter().try_fold(input.clone(), |x, layer| layer.apply(&x))?;
        self.ends.replace(Some([input.clone(), output]));
        Ok(())
    }

    pub fn graph(&self) -> Result<Rc<Graph>> {
        if let Some(graph) = &*self.graph.borrow() {
            return Ok(graph.clone());
        }
        let Some([input, output]) = &*self.ends.borrow() else {
            bail!(Argument, "the model does not know the shape of its input yet"; "start it with Input(shape)");
        };
        Ok(self.graph.borrow_mut().insert(Rc::new(Graph::new(input, output)?)).clone())
    }

    pub fn run(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        ensure!(!self.members.borrow().layers.is_empty(), Argument, "the model has no layers"; "add some first");
        self.graph()?.run(x, training)
    }
}

impl Model {
    /// Starts a stack of layers for `float32` samples of the given shape.
    pub fn sequential(engine: &Engine, input_shape: impl AsRef<[usize]>) -> Sequential {
        let model = Self::empty(engine);
        Sequential(
            engine.input(input_shape, DType::F32).and_then(|input| model.set_input(&input)).map(|()| model),
        )
    }

    /// A sequential model with no layers. It takes the shape of its input from
    /// [`set_input`](Self::set_input), its first layer's `input_shape`, or the first data that it sees.
    pub fn empty(engine: &Engine) -> Self {
        Self::with_network(engine, true)
    }

    fn with_network(engine: &Engine, sequential: bool) -> Self {
        Self(Layer::with_body(Body::Network(Network {
            engine: engine.clone(),
            sequential,
            members: RefCell::default(),
            ends: RefCell::default(),
            graph: RefCell::default(),
            compiled: RefCell::default(),
        })))
    }

    /// The model that computes `output` from `input`, which comes from [`Engine::input`].
    pub fn new(input: &Tensor, output: &Tensor) -> Result<Self> {
        let (model, graph) = (Self::with_network(input.engine(), false), Graph::new(input, output)?);
        let used = graph.layers().into_iter().map(|(layer, _)| layer);
        let layers: Vec<Layer> = [InputLayer::new().into()].into_iter().chain(used).collect();
        let reserved: Vec<String> = layers.iter().filter_map(Layer::chosen_name).collect();
        let (network, mut members) = (model.network(), Members::default());
        for layer in &layers {
            if members.name_of(layer).is_none() {
                let name = members.name_for(layer, &reserved)?;
                members.push(name, layer);
            }
        }
        network.members.replace(members);
        network.ends.replace(Some([input.clone(), output.clone()]));
        network.graph.replace(Some(Rc::new(graph)));
        model.check_nesting()?;
        Ok(model)
    }

    pub(super) fn network(&self) -> &Network {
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
            Symbol::of(input).is_some_and(|symbol| matches!(symbol.node.step, Step::Input)),
            Argument,
            "a sequential model starts with an Input or a layer, not with {input:?}"
        );
        ensure!(
            network.ends.borrow().is_none() && network.layers().is_empty(),
            Argument,
            "an Input can only come first in a sequential model, and only once"
        );
        network.connect(input)
    }

    /// Puts a layer on top of a sequential model.
    pub fn add(&self, layer: impl Into<Layer>) -> Result<()> {
        let (layer, network) = (layer.into(), self.network());
        ensure!(network.sequential, Argument, "layers can be added only to a sequential model";
            "apply the layer to the output, and make a new Model");
        ensure!(!layer.flatten().contains(self), Argument, "a model cannot contain itself");
        layer.check_nesting()?;
        let name = network.members.borrow_mut().name_for(&layer, &[])?;
        let mut ends = network.ends.borrow().clone();
        match (&ends, layer.0.input_shape.get().or_else(|| layer.as_model()?.sample_shape())) {
            (None, Some(shape)) if network.layers().is_empty() => {
                let input = network.engine.input(shape, DType::F32)?;
                ends = Some([input.clone(), input]);
            }
            (Some([_, x]), Some(shape)) => {
                let sample = &x.shape()[1..];
                let fits = shape.rank() == sample.len()
                    && shape.iter().zip(sample).all(|(&a, &b)| a == b || a == OPEN || b == OPEN);
                ensure!(fits || layer.as_model().is_some(), Shape,
                    "layer {name:?} has input_shape {shape}, but the model gives it batches of shape {}", x.shape();
                    "only the first layer needs an input_shape");
            }
            _ => {}
        }
        layer.offer_name(&name);
        if let Some([_, output]) = &mut ends {
            *output = layer.apply(output)?;
        }
        network.members.borrow_mut().push(name, &layer);
        network.ends.replace(ends);
        network.graph.take();
        Ok(())
    }

    fn sample_shape(&self) -> Option<Shape> {
        Shape::new(self.input()?.shape().get(1..)?).ok()
    }

    /// The engine that it lives on.
    pub fn engine(&self) -> &Engine {
        &self.network().engine
    }

    /// Its input, once that is known.
    pub fn input(&self) -> Option<Tensor> {
        self.network().ends.borrow().as_ref().map(|[input, _]| input.clone())
    }

    /// Its output, once its input is known.
    pub fn output(&self) -> Option<Tensor> {
        self.network().ends.borrow().as_ref().map(|[_, output]| output.clone())
    }

    /// Its layers in Keras's order. As there, a functional model's list starts with an `InputLayer`.
    pub fn layers(&self) -> Vec<Layer> {
        self.network().layers()
    }

    /// The layer that has `name` in this model.
    pub fn get_layer(&self, name: &str) -> Result<Layer> {
        let members = self.network().members.borrow();
        let Some(&index) = members.by_name.get(name) else {
            let names: Vec<_> = members.layers.iter().map(|(name, _)| &**name).collect();
            let help = nearest(name, names.iter().copied()).map_or_else(
                || format!("its layers are {names:?}"),
                |near| format!("did you mean {near:?}?"),
            );
            bail!(Argument, "the model has no layer named {name:?}"; "{help}");
        };
        Ok(members.layers[index].1.clone())
    }

    pub(crate) fn compiled(&self) -> &RefCell<Option<Rc<Compiled>>> {
        &self.network().compiled
    }

    /// Declares the weights for batches like `input`, and checks what only the whole model shows.
    pub(crate) fn prepare(&self, input: Shape) -> Result<()> {
        self.check_nesting()?;
        self.build(self.engine(), input)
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

/// A sequential model in the making, from [`Model::sequential`]. The first error waits for [`build`](Self::build).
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
