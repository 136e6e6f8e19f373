//! What is inside a model: its layers with their names, and the graph that joins them.

use alloc::{rc::Rc, string::String, vec, vec::Vec};
use core::cell::RefCell;

use super::{
    Context, Layer,
    graph::{Ends, Graph},
    layers::InputLayer,
    names::Members,
    symbol::Symbol,
};
use crate::{
    DType, Engine, OPEN, Result, Spec, Tensor, Variable, engine::with_slot, order::TryVec, train::Compiled,
};

pub(crate) type Function = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Sequential,
    Functional,
    /// Recorded from a function.
    Lambda,
    /// A function of targets and outputs, whose targets may have other sizes than it was recorded with.
    Objective,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Sequential, Self::Functional, Self::Lambda, Self::Objective];

    pub fn name(self) -> &'static str {
        ["Sequential", "Functional", "Lambda", "Objective"][self as usize]
    }
}

pub(super) struct Network {
    pub engine: Engine,
    pub kind: Kind,
    pub members: RefCell<Members>,
    /// Unknown until a sequential model or a function learns the shape of its input.
    ends: RefCell<Option<Ends>>,
    graph: RefCell<Option<Rc<Graph>>>,
    /// Let go once it has been recorded.
    pub function: RefCell<Option<Rc<Function>>>,
    pub compiled: RefCell<Option<Rc<Compiled>>>,
    pub metadata: RefCell<Option<crate::config::Value>>,
}

impl Network {
    pub fn new(engine: &Engine, kind: Kind) -> Self {
        let (members, ends, graph, function, compiled, metadata) = Default::default();
        Self { engine: engine.clone(), kind, members, ends, graph, function, compiled, metadata }
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.members.borrow().layers.iter().map(|(_, layer)| layer.clone()).collect()
    }

    pub fn name_of(&self, layer: &Layer) -> String {
        self.members.borrow().name_of(layer).cloned().unwrap_or_else(|| layer.name())
    }

    /// The variables that its plain operations use, and those of a custom loss.
    pub fn variables(&self) -> Vec<Variable> {
        let mut variables = self.graph().map_or(Vec::new(), |graph| graph.variables());
        if let Some(compiled) = &*self.compiled.borrow() {
            for loss in compiled.custom_losses().filter_map(Layer::as_model) {
                variables.append(&mut loss.network().variables());
            }
        }
        variables
    }

    /// Some of its ends as tensors, once they are known.
    pub fn tensors(&self, which: fn(&Ends) -> &[Symbol]) -> Vec<Tensor> {
        let ends = self.ends.borrow();
        ends.as_ref().map_or(&[][..], which).iter().map(|symbol| symbol.tensor(&self.engine)).collect()
    }

    pub fn ends(&self) -> Option<Ends> {
        self.ends.borrow().clone()
    }

    /// For a sequential model, whose layers are its members already.
    pub fn set_ends(&self, ends: Option<Ends>) {
        self.ends.replace(ends);
        self.graph.take();
    }

    /// Takes in the graph between `ends`, with any layers that it does not have yet.
    pub fn connect(&self, ends: Ends) -> Result<()> {
        let (graph, mut members) = (Graph::new(&ends)?, self.members.borrow_mut());
        let input_layers =
            if self.kind == Kind::Functional && members.layers.is_empty() { ends.inputs.len() } else { 0 };
        let used = graph.layers().into_iter().map(|(layer, _)| layer);
        let layers: Vec<Layer> = (0..input_layers).map(|_| InputLayer::new().into()).chain(used).collect();
        members.admit(&layers)?;
        self.ends.replace(Some(ends));
        self.graph.replace(Some(Rc::new(graph)));
        Ok(())
    }

    /// Gives a network that has no inputs yet some for batches like `inputs`.
    pub fn build(&self, engine: &Engine, inputs: &[Spec]) -> Result<()> {
        self.engine.check_owns(engine)?;
        if self.ends.borrow().is_some() {
            return Ok(());
        }
        let input = |spec: &Spec| {
            ensure!(
                spec.shape.rank() > 0,
                Shape,
                "a model or a custom layer takes a batch of samples, not a single number"
            );
            engine.input(&spec.shape[1..], if self.kind == Kind::Lambda { spec.dtype } else { DType::F32 })
        };
        let inputs = inputs.iter().map(input).try_vec()?;
        if self.kind == Kind::Sequential {
            return self.stack_on(&inputs);
        }
        let Some(function) = self.function.take() else {
            bail!(Argument, "a custom layer cannot apply itself")
        };
        // It is user code, which sees real tensors even when a plan is being recorded around it.
        let traced = || with_slot(&engine.0.tracing, Some(()), || self.record(&*function, &inputs)).0;
        let result = with_slot(&engine.0.recording, None, || with_slot(&engine.0.tape, None, traced).0).0;
        self.function.replace(result.is_err().then_some(function));
        result
    }

    fn record(&self, function: &Function, inputs: &[Tensor]) -> Result<()> {
        let outputs = function(inputs)?;
        ensure!(!outputs.is_empty(), Argument, "a custom function must return a tensor");
        let symbol = |output: &Tensor| {
            self.engine.check_owns(output.engine())?;
            Symbol::reaching(output)?.ok_or_else(|| error!(Argument, "a custom function returned a constant"; "compute the result from its arguments"))
        };
        let inputs = Symbol::all_of(inputs);
        self.connect(Ends { inputs, outputs: outputs.iter().map(symbol).try_vec()?, losses: vec![] })
    }

    /// Applies a sequential model's layers to its new inputs.
    pub fn stack_on(&self, inputs: &[Tensor]) -> Result<()> {
        let apply = |x: Vec<Tensor>, layer: &Layer| {
            layer.apply_all(&x, Default::default()).and_then(|y| Ok(vec![layer.only(y)?]))
        };
        let outputs = self.layers().iter().try_fold(inputs.to_vec(), apply)?;
        self.set_ends(Some(Ends {
            inputs: Symbol::all_of(inputs),
            outputs: Symbol::all_of(&outputs),
            losses: vec![],
        }));
        Ok(())
    }

    pub fn graph(&self) -> Result<Rc<Graph>> {
        if let Some(graph) = &*self.graph.borrow() {
            return Ok(graph.clone());
        }
        let Some(ends) = &*self.ends.borrow() else {
            bail!(Argument, "the model does not know the shape of its input yet"; "start it with Input(shape)");
        };
        Ok(self.graph.borrow_mut().insert(Rc::new(Graph::new(ends)?)).clone())
    }

    pub fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        ensure!(self.kind != Kind::Sequential || !self.members.borrow().layers.is_empty(), Argument,
            "the model has no layers"; "add some first");
        let graph = self.graph()?;
        let declared = &graph.ends.inputs;
        ensure!(inputs.len() == declared.len(), Argument, "the model takes {} input(s), but got {}", declared.len(), inputs.len();
            "several inputs are an array, in the order that the model was given them");
        let accept = |(index, (x, declared)): (usize, (&Tensor, &Symbol))| {
            let accepted = self.accept(x, declared.spec(), self.kind == Kind::Objective && index == 0);
            accepted.map_err(|error| {
                if inputs.len() > 1 && self.kind != Kind::Objective {
                    error.within(format_args!("input {index}"))
                } else {
                    error
                }
            })
        };
        graph.run(&inputs.iter().zip(declared).enumerate().map(accept).try_vec()?, context)
    }

    /// `x` as its input was declared. Like Keras, this adds or drops a last axis of size one.
    fn accept(&self, x: &Tensor, Spec { shape: declared, dtype }: Spec, any_sizes: bool) -> Result<Tensor> {
        let given = x.shape();
        let fitted = match (declared.last(), given.last()) {
            (last, _) if declared.rank() == given.rank() + 1 && (any_sizes || last == Some(&1)) => {
                x.expand_dims(-1)?
            }
            (_, Some(1)) if given.rank() == declared.rank() + 1 => x.squeeze_axis(-1)?,
            _ => x.clone(),
        };
        let fits = |(&size, &other): (&usize, &usize)| any_sizes || size == OPEN || size == other;
        let what = if matches!(self.kind, Kind::Lambda | Kind::Objective) {
            "the custom function was recorded for"
        } else {
            "the model takes"
        };
        ensure!(fitted.rank() == declared.rank() && declared.iter().zip(&*fitted.shape()).all(fits), Shape,
            "{what} batches of shape {declared}, but got {given}";
            "the first axis counts the samples; reshape the data or change the Input");
        Ok(fitted.astype(dtype)?.with_mask(x.mask()))
    }
}
