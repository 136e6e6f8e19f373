//! A layer of the user's own. Its forward pass is traced once for each kind of input that it meets,
//! and for each mode if it asks about that. A stored layer has only those programs.

use alloc::{boxed::Box, rc::Rc, vec::Vec};
use core::{
    cell::{Cell, RefCell},
    fmt,
};

use super::{Subgraph, stand_in};
use crate::{
    OPEN, Result, Sizes, Tensor, Variable,
    collect::{TryVec, sorted_by},
    config::{Setting, Sizing, Value},
    ext::EngineExt,
    nn::{
        Builder, Call, Context, Definition, Forward, Layer, Weight,
        layer::{
            definition::{Stock, Takes},
            names::Members,
        },
    },
    op::TensorType,
    parallel, program,
};

/// The most kinds of input that one layer is traced for.
const MOST_RECORDINGS: usize = 256;

impl Layer {
    /// A layer of your own, written as the stock ones are.
    ///
    /// Its forward pass is traced on stand-ins for the inputs, so it cannot read values. What it
    /// assigns, draws or adds to the loss happens at each call. The layer saves and loads without
    /// its code, and exports to ONNX. Its weights come in the order that they were added, and then
    /// those of the layers that it applies.
    ///
    /// ```
    /// # use nnscript_nn::{prelude::*, nn::{Builder, Definition, Forward, Weight, initializers::Zeros}};
    /// struct Centred;
    ///
    /// impl Definition for Centred {
    ///     fn build(&self, layer: &mut Builder) -> Result<Forward, Error> {
    ///         let width = layer.size_of(-1)?;
    ///         let mean = Weight::new("mean", [width]).initializer(Zeros::new()).trainable(false);
    ///         let mean = layer.add_weight(mean)?;
    ///         Ok(Box::new(move |call| {
    ///             let x = &call.inputs()[0];
    ///             if call.training() {
    ///                 mean.assign(&x.moments([0], false)?.0)?;
    ///             }
    ///             Ok(vec![x.sub(mean.value()?)?])
    ///         }))
    ///     }
    /// }
    ///
    /// let x = Engine::cpu().tensor([2, 1], &[1.0, 3.0])?;
    /// let centred = Layer::custom(Centred).apply_in_mode(&x, true)?;
    /// assert_eq!(centred.to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn custom(definition: impl Definition + 'static) -> Self {
        Self::of(Custom::new(Programs::of(
            Box::new(definition),
            Sizing::Batch,
        )))
    }
}

class! {
    /// The user's own layer.
    pub(super) Custom as "Layer": Layer (
        /// Its weights and its traces.
        programs: Programs,
    ) {}
    positional: 0, unimplemented: []
}

#[derive(Clone)]
pub(super) struct Programs(Rc<State>);

struct State {
    code: RefCell<Code>,
    sizing: Sizing,
    weights: RefCell<Vec<Weight>>,
    recordings: RefCell<Vec<Recording>>,
    /// The layers that the recordings apply.
    members: RefCell<Members>,
}

enum Code {
    Unbuilt(Box<dyn Definition>),
    Built(Rc<Forward>),
    /// It is being built or traced now.
    Running,
    /// The layer was loaded.
    Absent,
}

/// The forward pass for one kind of input.
#[derive(Clone)]
struct Recording {
    /// The rank of each input's mask.
    masks: Vec<Option<usize>>,
    inference: Subgraph,
    /// If it differs.
    training: Option<Subgraph>,
}

impl Recording {
    fn graphs(&self) -> impl Iterator<Item = &Subgraph> {
        [&self.inference].into_iter().chain(&self.training)
    }

    fn has_shapes_of(&self, inputs: &[Tensor]) -> bool {
        let fits = |(ty, input): (&TensorType, &Tensor)| {
            let mut sizes = ty.sizes.iter().zip(input.sizes().iter());
            ty.rank() == input.rank()
                && sizes.all(|(own, given)| own.fixed().is_none() || own == given)
        };
        self.inference.0.program.inputs == inputs.len()
            && self.inference.0.input_types().zip(inputs).all(fits)
    }

    fn is_for(&self, inputs: &[Tensor]) -> bool {
        self.has_shapes_of(inputs)
            && self
                .inference
                .0
                .input_types()
                .map(|ty| ty.dtype)
                .eq(inputs.iter().map(Tensor::dtype))
            && self.masks == mask_ranks(inputs)
    }
}

fn mask_ranks(inputs: &[Tensor]) -> Vec<Option<usize>> {
    inputs
        .iter()
        .map(|input| input.mask().map(Tensor::rank))
        .collect()
}

impl Programs {
    pub(super) fn of(definition: Box<dyn Definition>, sizing: Sizing) -> Self {
        Self::with(Code::Unbuilt(definition), sizing, Vec::new())
    }

    fn with(code: Code, sizing: Sizing, weights: Vec<Weight>) -> Self {
        Self(Rc::new(State {
            code: RefCell::new(code),
            sizing,
            weights: RefCell::new(weights),
            recordings: RefCell::default(),
            members: RefCell::default(),
        }))
    }

    /// The layers that its recordings apply.
    fn layers(&self) -> Vec<Layer> {
        let members = self.0.members.borrow();
        members
            .layers
            .iter()
            .map(|(_, layer)| layer.clone())
            .collect()
    }

    fn forward(&self, call: &Call) -> Result<Vec<Tensor>> {
        let recording = self.recording_for(call)?;
        let Subgraph(graph) = recording
            .training
            .as_ref()
            .filter(|_| call.context.training)
            .unwrap_or(&recording.inference);
        let engine = call.inputs[0].engine();
        let has_fixed_batch = graph
            .input_types()
            .any(|ty| ty.shape().first().is_some_and(|&size| size != OPEN));
        ensure!(
            self.0.sizing == Sizing::Exact || !has_fixed_batch || parallel::shard(engine).is_none(),
            Argument,
            "the batch cannot be split among ranks, since this layer needs to know its size"
        );
        let converted = |(input, ty): (&Tensor, &TensorType)| {
            Ok(input.astype(ty.dtype)?.with_mask(input.mask()))
        };
        graph.run(
            &call
                .inputs
                .iter()
                .zip(graph.input_types())
                .map(converted)
                .try_vec()?,
            call.context,
        )
    }

    fn recording_for(&self, call: &Call) -> Result<Recording> {
        let find = |suits: fn(&Recording, &[Tensor]) -> bool| {
            self.0
                .recordings
                .borrow()
                .iter()
                .find(|it| suits(it, call.inputs))
                .cloned()
        };
        if let Some(recording) = find(Recording::is_for) {
            return Ok(recording);
        }
        let forward = match self.0.code.replace(Code::Running) {
            Code::Built(forward) => forward,
            Code::Running => bail!(Argument, "a custom layer cannot apply itself"),
            code @ (Code::Absent | Code::Unbuilt(_)) => {
                self.0.code.replace(code);
                return find(Recording::has_shapes_of).ok_or_else(|| self.unrecorded(call.inputs));
            }
        };
        let recording = self.trace(&forward, call);
        self.0.code.replace(Code::Built(forward));
        let recording = recording?;
        // A layer or a variable that the forward pass makes is another one in each trace.
        let is_own = |weight: &Variable| {
            call.layer
                .own_weights()
                .iter()
                .any(|own| own.variable == *weight)
        };
        let first = self
            .0
            .recordings
            .borrow()
            .first()
            .unwrap_or(&recording)
            .clone();
        let trained = first
            .training
            .unwrap_or(first.inference)
            .trainable_weights();
        ensure!(
            recording.graphs().flat_map(Subgraph::trainable_weights).all(|it| trained.contains(&it)
                || is_own(&it)),
            Argument,
            "its forward pass has a trainable weight that it did not have in training, as a layer \
             or a Variable that it makes at each call would be";
            "make those when the layer is built, and freeze any that only inference uses"
        );
        self.add(recording.clone())?;
        call.layer.name_weights();
        Ok(recording)
    }

    fn unrecorded(&self, inputs: &[Tensor]) -> crate::Error {
        let shapes =
            |it: &Recording| Vec::from_iter(it.inference.0.input_types().map(TensorType::shape));
        error!(
            Shape,
            "it was stored without its code, for inputs of {:?}, but got {:?}",
            Vec::from_iter(self.0.recordings.borrow().iter().map(shapes)),
            Vec::from_iter(inputs.iter().map(Tensor::shape));
            "leave that size open in the Input of the model that is saved"
        )
    }

    /// Traces `forward` with as many sizes left open as it can do with.
    fn trace(&self, forward: &Forward, call: &Call) -> Result<Recording> {
        let engine = call.inputs[0].engine();
        let exact = Vec::from_iter(
            call.inputs
                .iter()
                .map(|it| stand_in(engine, it.sizes().clone(), it)),
        );
        let mut attempts = Vec::new();
        if self.0.sizing == Sizing::Batch {
            attempts.push(self.open_inputs(call.inputs, true)?);
            attempts.push(self.open_inputs(call.inputs, false)?);
        }
        attempts.push(exact);
        attempts.dedup_by(|a, b| a.iter().map(Tensor::shape).eq(b.iter().map(Tensor::shape)));

        let masks = mask_ranks(call.inputs);
        let attempt = |inputs: &Vec<Tensor>| {
            let masked = |(input, rank): (&Tensor, &Option<usize>)| {
                rank.map_or(input.clone(), |rank| program::carrying_mask(input, rank))
            };
            let inputs = Vec::from_iter(inputs.iter().zip(&masks).map(masked));
            let (inference, depends_on_mode) = trace_mode(forward, call, &inputs, false)?;
            let training = depends_on_mode
                .then(|| trace_mode(forward, call, &inputs, true))
                .transpose()?;
            Ok(Recording {
                masks: masks.clone(),
                inference,
                training: training.map(|(graph, _)| graph),
            })
        };
        let (last, earlier) = attempts.split_last().expect("one is exact");
        earlier
            .iter()
            .find_map(|inputs| attempt(inputs).ok())
            .map_or_else(|| attempt(last), Ok)
    }

    /// Stand-ins with an open batch size. With `follows_history`, so is any size that differs from
    /// what an earlier recording had, as a sequence's length may.
    fn open_inputs(&self, inputs: &[Tensor], follows_history: bool) -> Result<Vec<Tensor>> {
        let recordings = self.0.recordings.borrow();
        let open = |(index, input): (usize, &Tensor)| {
            let earlier = recordings
                .iter()
                .filter_map(|it| it.inference.0.input_types().nth(index));
            let mut sizes = input.sizes().clone();
            for earlier in earlier.filter(|ty| follows_history && ty.rank() == input.rank()) {
                for axis in
                    (1..input.rank()).filter(|&axis| earlier.shape()[axis] != input.shape()[axis])
                {
                    sizes = sizes.with(
                        axis,
                        input.engine().input([OPEN], input.dtype())?.size_of(1)?,
                    )?;
                }
            }
            program::input_like(input.engine(), &sizes, input.dtype())
        };
        inputs.iter().enumerate().map(open).try_vec()
    }

    fn add(&self, recording: Recording) -> Result<()> {
        let mut recordings = self.0.recordings.borrow_mut();
        ensure!(
            recordings.len() < MOST_RECORDINGS,
            Shape,
            "it has met more than {MOST_RECORDINGS} shapes of input, and needs to know each of \
             them";
            "take sizes from x.shape without looping over them, or pad the inputs to a few shapes"
        );
        let layers = recording.graphs().flat_map(Subgraph::layers);
        let in_order = sorted_by(layers, |layer| {
            layer.0.made.get().or(layer.0.first_use.get()).unwrap_or(0) as usize
        });
        let mut members = self.0.members.borrow_mut();
        for layer in in_order {
            if members.name_of(&layer).is_none() {
                let name = members.name_for(&layer, &[])?;
                members.push(name, &layer);
            }
        }
        recordings.push(recording);
        Ok(())
    }
}

/// The program of one mode, and whether the pass asked which mode that is.
fn trace_mode(
    forward: &Forward,
    outer: &Call,
    inputs: &[Tensor],
    training: bool,
) -> Result<(Subgraph, bool)> {
    let engine = inputs[0].engine();
    let losses = RefCell::default();
    let call = Call {
        inputs,
        context: Context {
            training,
            losses: Some(&losses),
            ..Context::default()
        },
        depends_on_mode: Cell::default(),
        ..*outer
    };
    let (outputs, traced) = program::trace_function(engine, true, || forward(&call));
    let outputs = outputs?;
    ensure!(
        !outputs.is_empty(),
        Argument,
        "a custom function must return a tensor"
    );
    let losses = losses.take();
    outputs
        .iter()
        .chain(&losses)
        .try_for_each(|it| engine.check_owns(it.engine()))?;
    let arguments: Vec<Sizes> = outer.inputs.iter().map(|it| it.sizes().clone()).collect();
    let graph = Subgraph::new(inputs.to_vec(), &arguments, &outputs, &losses, traced)?;
    Ok((graph, call.depends_on_mode.get()))
}

impl Definition for Custom {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let state = &self.programs.0;
        match state.code.replace(Code::Running) {
            Code::Unbuilt(definition) => {
                let engine = layer.engine.clone();
                match program::eagerly(&engine, || definition.build(layer)) {
                    Ok(forward) => state.code.replace(Code::Built(Rc::new(forward))),
                    Err(error) => {
                        state.code.replace(Code::Unbuilt(definition));
                        return Err(error);
                    }
                };
                state.weights.replace(layer.declared.clone());
            }
            Code::Running => bail!(Argument, "a custom layer cannot apply itself"),
            code @ (Code::Built(_) | Code::Absent) => {
                state.code.replace(code);
                for weight in state.weights.borrow().clone() {
                    layer.add_weight(weight)?;
                }
            }
        }
        let programs = self.programs.clone();
        Ok(Box::new(move |call| programs.forward(call)))
    }
}

impl Stock for Custom {
    fn takes(&self) -> Takes {
        Takes::Inputs(1..=usize::MAX)
    }

    fn consumes_mask(&self) -> bool {
        self.programs
            .0
            .recordings
            .borrow()
            .iter()
            .flat_map(Recording::graphs)
            .any(|graph| graph.0.may_use_mask())
    }

    fn parts(&self) -> Vec<Layer> {
        self.programs.layers()
    }

    fn variables(&self) -> Vec<Variable> {
        self.programs
            .0
            .recordings
            .borrow()
            .iter()
            .flat_map(Recording::graphs)
            .flat_map(|graph| graph.0.variables())
            .collect()
    }

    fn check_can_be_stored(&self) -> Result<()> {
        ensure!(
            !matches!(*self.programs.0.code.borrow(), Code::Unbuilt(_)),
            Argument,
            "a custom layer or function has not seen its inputs yet, so it cannot be saved";
            "give the model an Input, or apply it once first"
        );
        Ok(())
    }
}

impl Setting for Programs {
    fn from_value(value: &Value) -> Result<Self> {
        let sizing = if value.field("is_exact")? {
            Sizing::Exact
        } else {
            Sizing::Batch
        };
        let programs = Self::with(Code::Absent, sizing, value.field("weights")?);
        // They come first, so that they keep their order.
        for layer in value.field::<Vec<Layer>>("layers")? {
            programs.0.members.borrow_mut().push(layer.name(), &layer);
        }
        for saved in value.field::<Vec<Value>>("recordings")? {
            let recording = Recording {
                masks: saved.field("masks")?,
                inference: saved.field("inference")?,
                training: saved.field("training")?,
            };
            let inputs = recording.inference.0.program.inputs;
            ensure!(
                recording.graphs().all(|it| it.0.program.inputs == inputs),
                File,
                "its two modes take other inputs"
            );
            programs.add(recording)?;
        }
        Ok(programs)
    }

    fn to_value(&self) -> Value {
        let recording = |it: &Recording| {
            Value::map([
                ("masks", it.masks.to_value()),
                ("inference", it.inference.to_value()),
                ("training", it.training.to_value()),
            ])
        };

        Value::map([
            ("is_exact", Value::Bool(self.0.sizing == Sizing::Exact)),
            ("weights", self.0.weights.borrow().to_value()),
            ("layers", self.layers().to_value()),
            (
                "recordings",
                Value::List(self.0.recordings.borrow().iter().map(recording).collect()),
            ),
        ])
    }
}

impl fmt::Debug for Programs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} recordings", self.0.recordings.borrow().len())
    }
}
