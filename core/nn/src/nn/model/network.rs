//! What is inside a model: its layers with their names, and the graph that joins them.

use alloc::{
    boxed::Box,
    collections::BTreeMap,
    rc::{Rc, Weak},
    string::String,
    vec,
    vec::Vec,
};
use core::{
    any::Any,
    cell::{Cell, RefCell},
};

use super::graph::{Ends, Graph};
use crate::{
    DType, Engine, Result, Size, Sizes, Tensor, Variable,
    collect::TryVec,
    config::{Function, Value},
    ext::EngineExt,
    nn::{Context, Layer, Named, layer::names::Members, layers::InputLayer},
    op::TensorType,
    program,
};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::nn) enum Kind {
    Sequential,
    Functional,
    /// Recorded from a function.
    Lambda,
    /// A function of targets and outputs, whose targets may have other sizes than it was recorded
    /// with.
    Objective,
    /// The models and the variables that a user's step trains. It has no graph.
    Step,
}

impl Kind {
    pub const ALL: [Self; 5] = [
        Self::Sequential,
        Self::Functional,
        Self::Lambda,
        Self::Objective,
        Self::Step,
    ];

    pub fn name(self) -> &'static str {
        ["Sequential", "Functional", "Lambda", "Objective", "Step"][self as usize]
    }
}

/// What compiling attaches to a model.
pub(crate) struct Attached {
    /// The optimizer and the objectives, of which a model knows nothing.
    pub state: Rc<dyn Any>,
    /// Their variables are among the model's weights.
    pub custom_losses: Vec<Layer>,
}

pub(in crate::nn) struct Network {
    pub engine: Engine,
    pub kind: Kind,
    pub members: RefCell<Members>,
    /// Unknown until a sequential model or a function learns the shape of its input.
    ends: RefCell<Option<Ends>>,
    graph: RefCell<Option<Rc<Graph>>>,
    /// Let go once it has been recorded.
    pub function: RefCell<Option<Rc<Function>>>,
    pub compiled: RefCell<Option<Attached>>,
    pub metadata: RefCell<Option<Value>>,
    /// Counts the changes after which a plan of it is out of date.
    pub revision: Cell<u32>,
    /// The plans that calls such as `predict` keep for their next time, each of its own type.
    pub kept: RefCell<Vec<Box<dyn Any>>>,
    /// What asks the fit that it is in to stop.
    pub stop: RefCell<Weak<Cell<bool>>>,
    /// A step's variables that belong to no layer.
    pub loose: RefCell<Vec<Variable>>,
    /// By its place, what an input is filled with if it is left out.
    pub input_defaults: RefCell<BTreeMap<usize, f64>>,
    pub padding_mask: Cell<Option<PaddingMask>>,
    /// Last, so that it is dropped after the weights and the optimizer's state.
    _trim: Option<TrimOnDrop>,
}

/// Returns a dropped model's memory to the device's driver at once.
struct TrimOnDrop(Engine);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        crate::budget::trim(&self.0);
    }
}

/// What [`Model::set_padding_mask`](super::Model::set_padding_mask) was given.
#[derive(Clone, Copy)]
pub(crate) struct PaddingMask {
    pub input: usize,
    pub max_length: usize,
}

impl Network {
    pub fn new(engine: &Engine, kind: Kind) -> Self {
        Self {
            engine: engine.clone(),
            kind,
            members: RefCell::default(),
            ends: RefCell::default(),
            graph: RefCell::default(),
            function: RefCell::default(),
            compiled: RefCell::default(),
            metadata: RefCell::default(),
            revision: Cell::default(),
            kept: RefCell::default(),
            stop: RefCell::default(),
            loose: RefCell::default(),
            input_defaults: RefCell::default(),
            padding_mask: Cell::default(),
            _trim: (!matches!(kind, Kind::Lambda | Kind::Objective))
                .then(|| TrimOnDrop(engine.clone())),
        }
    }

    /// Notes that plans of it are out of date.
    pub fn revise(&self) {
        self.revision.update(|revision| revision.wrapping_add(1));
        self.kept.take();
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.members
            .borrow()
            .layers
            .iter()
            .map(|(_, layer)| layer.clone())
            .collect()
    }

    pub fn name_of(&self, layer: &Layer) -> String {
        self.members
            .borrow()
            .name_of(layer)
            .cloned()
            .unwrap_or_else(|| layer.name())
    }

    /// The variables that its plain operations use, and those of a custom loss.
    pub fn variables(&self) -> Vec<Variable> {
        let mut variables = self.graph().map_or(Vec::new(), |graph| graph.variables());
        variables.extend_from_slice(&self.loose.borrow());
        if let Some(compiled) = &*self.compiled.borrow() {
            for loss in compiled.custom_losses.iter().filter_map(Layer::as_model) {
                variables.append(&mut loss.network().variables());
            }
        }
        variables
    }

    /// Some of its ends, once they are known.
    pub fn tensors(&self, which: fn(&Ends) -> &[Tensor]) -> Vec<Tensor> {
        self.ends.borrow().as_ref().map_or(&[][..], which).to_vec()
    }

    pub fn ends(&self) -> Option<Ends> {
        self.ends.borrow().clone()
    }

    /// For a sequential model, whose layers are its members already.
    pub fn set_ends(&self, ends: Option<Ends>) {
        self.ends.replace(ends);
        self.graph.take();
        self.revise();
    }

    /// Takes in the graph between `ends`, with any layers that it does not have yet.
    pub fn connect(&self, ends: Ends, arguments: &[Sizes]) -> Result<()> {
        let graph = Graph::new(&ends, arguments)?;
        let mut members = self.members.borrow_mut();
        let input_layers = if self.kind == Kind::Functional && members.layers.is_empty() {
            ends.inputs.len()
        } else {
            0
        };
        let used = graph.layers().into_iter().map(|(layer, _)| layer);
        let input_layer = |input: &Tensor| {
            let layer = Layer::from(InputLayer::new());
            layer.note_use(input);
            program::input_name(input).map_or(layer.clone(), |name| layer.named(&name))
        };
        let layers: Vec<Layer> = ends.inputs[..input_layers]
            .iter()
            .map(input_layer)
            .chain(used)
            .collect();
        members.admit(&layers)?;
        self.ends.replace(Some(ends));
        self.graph.replace(Some(Rc::new(graph)));
        self.revise();
        Ok(())
    }

    /// Gives a network that has no inputs yet some for batches like `arguments`.
    pub fn build(&self, engine: &Engine, arguments: &[TensorType]) -> Result<()> {
        self.engine.check_owns(engine)?;
        if self.ends.borrow().is_some() {
            return Ok(());
        }
        ensure!(
            self.kind != Kind::Step,
            Argument,
            "this holds the models of a step, and cannot itself be applied";
            "take them from its layers"
        );
        let input = |ty: &TensorType| {
            ensure!(
                ty.rank() > 0,
                Shape,
                "a model or a custom layer takes a batch of samples, not a single number"
            );
            ensure!(
                !ty.shape()[1..].contains(&0),
                Shape,
                "a model's input cannot have the empty shape {}",
                ty.sizes.without(0..1)?
            );
            program::input_like(
                engine,
                &ty.sizes,
                if self.kind == Kind::Lambda || ty.dtype == DType::String {
                    ty.dtype
                } else {
                    DType::F32
                },
            )
        };
        let inputs = arguments.iter().map(input).try_vec()?;
        if self.kind == Kind::Sequential {
            return self.stack_on(&inputs);
        }
        let Some(function) = self.function.take() else {
            bail!(Argument, "a custom layer cannot apply itself")
        };
        let arguments = Vec::from_iter(arguments.iter().map(|ty| ty.sizes.clone()));
        let result = self.record(&*function, &inputs, &arguments);
        self.function.replace(result.is_err().then_some(function));
        result
    }

    fn record(&self, function: &Function, inputs: &[Tensor], arguments: &[Sizes]) -> Result<()> {
        let (outputs, traced) = program::trace_function(&self.engine, false, || function(inputs));
        let outputs = outputs?;
        ensure!(
            !outputs.is_empty(),
            Argument,
            "a custom function must return a tensor"
        );
        let symbol = |output: &Tensor| {
            self.engine.check_owns(output.engine())?;
            program::as_output(output)?.ok_or_else(|| {
                error!(
                    Argument,
                    "a custom function returned a constant";
                    "compute the result from its arguments"
                )
            })
        };
        let ends = Ends::new(inputs.to_vec(), outputs.iter().map(symbol).try_vec()?);
        self.connect(Ends { traced, ..ends }, arguments)
    }

    /// Applies a sequential model's layers to its new inputs.
    pub fn stack_on(&self, inputs: &[Tensor]) -> Result<()> {
        let mut outputs = inputs.to_vec();
        for layer in self.layers() {
            outputs = vec![layer.only(layer.apply_all(&outputs, Default::default())?)?];
        }
        self.set_ends(Some(Ends::new(inputs.to_vec(), outputs)));
        Ok(())
    }

    pub fn graph(&self) -> Result<Rc<Graph>> {
        if let Some(graph) = &*self.graph.borrow() {
            return Ok(graph.clone());
        }
        let Some(ends) = &*self.ends.borrow() else {
            bail!(
                Argument,
                "the model does not know the shape of its input yet";
                "start it with Input(shape)"
            );
        };
        Ok(self
            .graph
            .borrow_mut()
            .insert(Rc::new(Graph::new(ends, &[])?))
            .clone())
    }

    pub fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        ensure!(
            self.kind != Kind::Sequential || !self.members.borrow().layers.is_empty(),
            Argument,
            "the model has no layers";
            "add some first"
        );
        let graph = self.graph()?;
        let declared = graph.input_types();
        let left_out =
            (inputs.len()..declared.len()).map(|index| self.default_input(index, inputs.first()?));
        let left_out = left_out.collect::<Option<Result<Vec<_>>>>().transpose()?;
        let inputs = &[inputs, &left_out.unwrap_or_default()].concat();
        ensure!(
            inputs.len() == declared.len(),
            Argument,
            "the model takes {} input(s), but got {}",
            declared.len(),
            inputs.len();
            "several inputs are an array, in the order that the model was given them"
        );
        let accept = |(index, (x, declared)): (usize, (&Tensor, &TensorType))| {
            let accepted = self.accept(x, declared, self.kind == Kind::Objective && index == 0);
            accepted.map_err(|error| {
                if inputs.len() > 1 && self.kind != Kind::Objective {
                    error.within(format_args!("input {index}"))
                } else {
                    error
                }
            })
        };
        graph.run(
            &inputs
                .iter()
                .zip(declared)
                .enumerate()
                .map(accept)
                .try_vec()?,
            context,
        )
    }

    /// What stands in for an input that is left out beside `first`, if it may be.
    pub fn default_input(&self, index: usize, first: &Tensor) -> Option<Result<Tensor>> {
        let value = *self.input_defaults.borrow().get(&index)?;
        let dtype = self.tensors(|ends| &ends.inputs).get(index)?.dtype();
        Some(self.engine.full(first.sizes(), value, dtype))
    }

    /// `x` as its input was declared. Like Keras, this adds or drops a last axis of size one.
    fn accept(&self, x: &Tensor, ty: &TensorType, any_sizes: bool) -> Result<Tensor> {
        let declared = ty.shape();
        let given = x.shape();
        let fitted = match (declared.last(), given.last()) {
            (last, _) if declared.rank() == given.rank() + 1 && (any_sizes || last == Some(&1)) => {
                x.expand_dims(-1)?
            }
            (_, Some(1)) if given.rank() == declared.rank() + 1 => x.squeeze_axis(-1)?,
            _ => x.clone(),
        };
        let fits = |(size, &other): (Size, &usize)| {
            any_sizes || size.fixed().is_none() || size == other.into()
        };
        let what = if matches!(self.kind, Kind::Lambda | Kind::Objective) {
            "the custom function was recorded for"
        } else {
            "the model takes"
        };
        ensure!(
            fitted.rank() == declared.rank() && ty.sizes.iter().zip(&*fitted.shape()).all(fits),
            Shape,
            "{what} batches of shape {declared}, but got {given}";
            "the first axis counts the samples; reshape the data or change the Input"
        );
        ensure!(
         (ty.dtype == DType::String) == (x.dtype() == DType::String),
         Argument,
         "{what} {}, but got {}", ty.dtype, x.dtype();
         "strings go into an Input of dtype \"string\", and from there into TextVectorization or StringLookup"
        );
        Ok(fitted.astype(ty.dtype)?.with_mask(x.mask()))
    }
}
