//! The layer handle: building and applying.

mod adapting;
pub(super) mod builder;
pub(super) mod definition;
pub(super) mod kernel;
pub(super) mod lora;
pub(super) mod names;
mod nesting;
pub(crate) mod notes;
mod options;
mod uses;
pub(super) mod weights;

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};
use core::{
    cell::{Cell, OnceCell, RefCell},
    fmt,
};

use builder::Builder;
use definition::{Call, Context, Forward, Stock, Switches, Takes};
use names::Name;
use notes::Notes;
pub(in crate::nn) use uses::LayerCall;

use super::{
    Regularizer,
    model::network::{Kind, Network},
};
use crate::{
    DType, Engine, Error, Result, Shape, Spec, Tensor, Variable,
    config::Given,
    ext::{EngineExt, Scope},
    op::TensorType,
    parallel,
    program::{self, WeakStep},
};

/// A layer, with its weights once it has seen an input. Clones are handles to the same layer, so
/// one that is applied twice shares its weights.
///
/// Any options struct, such as [`Dense`](super::Dense), converts into one, and so does a
/// [`Model`](super::Model).
///
/// ```
/// # use nnscript_nn::prelude::*;
/// let x = Engine::cpu().ones([5, 3], DType::F32)?;
/// let layer = Dense::new(2).activation(Relu).named("head");
/// assert_eq!(layer.apply(&x)?.shape(), [5, 2]);
/// assert_eq!(layer.count_params(), 8);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Layer(pub(in crate::nn) Rc<State>);

pub(in crate::nn) struct State {
    pub name: RefCell<Name>,
    pub trainable: Cell<bool>,
    /// The type that a dense layer keeps its kernel in, or an embedding its table.
    pub kernel_dtype: Cell<DType>,
    /// The samples that it expects as the first layer of a sequential model.
    pub input_shape: Cell<Option<Shape>>,
    /// When it was first applied to a model's input, which orders the names that models make up.
    pub first_use: Cell<Option<u64>>,
    /// When it was made, if that is known, which orders the layers inside a custom one.
    pub made: Cell<Option<u64>>,
    /// Where it stands in models.
    uses: RefCell<Vec<WeakStep>>,
    /// The sums of the `add_loss` terms of its last direct call.
    last_losses: RefCell<Vec<Tensor>>,
    has_warned_of_mask: Cell<bool>,
    pub activity_regularizer: RefCell<Option<Regularizer>>,
    /// Counts the changes after which a plan of it is out of date, such as a new vocabulary.
    pub revision: Cell<u32>,
    pub body: Body,
}

pub(in crate::nn) enum Body {
    Single {
        definition: Box<dyn Stock>,
        built: OnceCell<Box<(Builder, Forward)>>,
    },
    Network(Box<Network>),
}

impl Body {
    fn class_name(&self) -> &'static str {
        match self {
            Self::Single { definition, .. } => definition.class().name,
            Self::Network(network) => network.kind.name(),
        }
    }
}

/// The options of [`Layer::apply_all`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Apply {
    /// Switches dropout and batch statistics on or off. By default they follow the model, and are
    /// off outside one. An augmentation layer that is applied directly, or in a model that has no
    /// weights, is then on.
    pub training: Option<bool>,
    /// For a recurrent layer: the states to start from.
    pub initial_state: Vec<Tensor>,
    /// Which steps of the input count, in place of its own [mask](Tensor::mask). For attention, it
    /// says which keys each query may see, and for a softmax which values take part.
    pub mask: Option<Tensor>,
    /// For attention: no query sees a later key.
    pub use_causal_mask: bool,
    /// For attention: the scores are a second output.
    pub return_attention_scores: bool,
}

impl Layer {
    pub(in crate::nn) fn of(definition: impl Stock + 'static) -> Self {
        Self::with_body(Body::Single {
            definition: Box::new(definition),
            built: OnceCell::new(),
        })
    }

    pub(in crate::nn) fn with_body(body: Body) -> Self {
        Self(Rc::new(State {
            name: Name::of_class(body.class_name()).into(),
            trainable: Cell::new(true),
            kernel_dtype: Cell::new(DType::F32),
            input_shape: Cell::default(),
            first_use: Cell::default(),
            made: Cell::default(),
            uses: RefCell::default(),
            last_losses: RefCell::default(),
            has_warned_of_mask: Cell::default(),
            activity_regularizer: RefCell::default(),
            revision: Cell::default(),
            body,
        }))
    }

    /// Keras's name for its kind, such as `Dense`.
    pub fn class_name(&self) -> &'static str {
        self.0.body.class_name()
    }

    /// Its output for `x`, in inference mode. Applied to a model's input, it adds itself to that
    /// model.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.only(self.apply_all(core::slice::from_ref(x), Apply::default())?)
    }

    /// [`apply`](Self::apply) with dropout and batch statistics switched on or off.
    pub fn apply_in_mode(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        self.only(self.apply_all(
            core::slice::from_ref(x),
            Apply {
                training: Some(training),
                ..Apply::default()
            },
        )?)
    }

    pub(crate) fn only(&self, mut outputs: Vec<Tensor>) -> Result<Tensor> {
        ensure!(
            outputs.len() == 1,
            Argument,
            "{self:?} has {} outputs, where one is needed",
            outputs.len();
            "apply it on its own, and build a Model from the outputs that you want"
        );
        Ok(outputs.swap_remove(0))
    }

    /// Its outputs for any number of inputs.
    pub fn apply_all(&self, inputs: &[Tensor], options: Apply) -> Result<Vec<Tensor>> {
        self.check_nesting()?;
        let Apply {
            training,
            initial_state,
            mask,
            use_causal_mask,
            return_attention_scores,
        } = options;
        ensure!(
            initial_state.is_empty() || matches!(self.takes(), Takes::Sequence { .. }),
            Argument,
            "{self:?} takes no initial_state";
            "only recurrent layers do"
        );
        let mut inputs = [inputs, &initial_state].concat();
        let has_mask = mask.is_some() && !matches!(self.takes(), Takes::Inputs(_));
        match (mask, inputs.first_mut()) {
            (Some(mask), Some(first)) if !has_mask => {
                *first = with_given_mask(first, &mask).map_err(|error| self.blame(error))?;
            }
            (mask, _) => inputs.extend(mask),
        }
        let switches = Switches {
            training,
            has_mask,
            causal: use_causal_mask,
            scores: return_attention_scores,
        };
        self.call(&inputs, switches)
    }

    fn call(&self, inputs: &[Tensor], switches: Switches) -> Result<Vec<Tensor>> {
        if program::is_building(inputs) {
            self.prepare(inputs, switches)
                .map_err(|error| self.blame(error))?;
            self.0
                .first_use
                .update(|first| first.or_else(|| Some(inputs[0].engine().new_id())));
        }
        let call = LayerCall {
            layer: self.clone(),
            switches,
        };
        let outputs = program::call(call, inputs)?;
        if let Some(output) = outputs.first() {
            self.note_use(output);
        }
        Ok(outputs)
    }

    fn takes(&self) -> Takes {
        self.definition()
            .map_or(Takes::Inputs(1..=usize::MAX), Stock::takes)
    }

    pub(in crate::nn) fn check_count(&self, count: usize) -> Result<()> {
        match self.takes() {
            Takes::Inputs(counts) => {
                let more = if counts.end() > counts.start() {
                    " or more"
                } else {
                    ""
                };
                ensure!(
                    counts.contains(&count),
                    Argument,
                    "it takes {}{more} input(s), but got {count}",
                    counts.start()
                );
            }
            Takes::Sequence { states } => ensure!(
                count == 1 || count == 1 + states,
                Argument,
                "it takes a sequence and perhaps {states} initial state(s), but got {count} tensors"
            ),
            Takes::Logits => ensure!(count == 1, Argument, "it takes 1 input, but got {count}"),
            Takes::Attention => ensure!(
                count == 2 || count == 3,
                Argument,
                "it takes a query, a value and perhaps a key, but got {count} input(s)";
                "for self-attention, pass the same tensor twice"
            ),
        }
        Ok(())
    }

    /// Checks that it takes such arguments, and builds it for them.
    fn prepare(&self, inputs: &[Tensor], switches: Switches) -> Result<()> {
        let takes = self.takes();
        let count = inputs.len().saturating_sub(usize::from(switches.has_mask));
        self.check_count(count)?;
        ensure!(
            !switches.has_mask || !matches!(takes, Takes::Inputs(_)),
            Argument,
            "it takes no mask beside its inputs"
        );
        ensure!(
            takes == Takes::Attention || !(switches.causal || switches.scores),
            Argument,
            "only attention takes use_causal_mask and return_attention_scores"
        );
        if self.built().is_some() {
            return Ok(());
        }
        let inputs = &inputs[..count];
        match &self.0.body {
            Body::Network(network) => {
                let ty = |input: &Tensor| TensorType {
                    sizes: input.sizes().clone(),
                    dtype: input.dtype(),
                };
                network.build(inputs[0].engine(), &Vec::from_iter(inputs.iter().map(ty)))
            }
            Body::Single { .. } => self.build(
                inputs[0].engine(),
                &inputs.iter().map(Tensor::shape).collect::<Vec<_>>(),
                vec![],
            ),
        }
    }

    pub(in crate::nn) fn forward(
        &self,
        inputs: &[Tensor],
        switches: Switches,
        context: Context,
    ) -> Result<Vec<Tensor>> {
        let is_validating = || {
            inputs
                .first()
                .and_then(|it| Notes::of(it.engine()))
                .is_some_and(|notes| notes.is_validating)
        };
        let path = self.path(context.parent);
        let context = Context {
            training: switches.training.unwrap_or(context.training) && !is_validating(),
            augments: context.augments && switches.training.is_none(),
            parent: Some((self, &path)),
            ..context
        };
        let run = || match (&self.0.body, self.built()) {
            (Body::Network(network), _) => network.run(inputs, context),
            (_, built) => {
                let (builder, forward) = built.expect("the layer was just built");
                let (inputs, mask) = inputs.split_at(inputs.len() - usize::from(switches.has_mask));
                builder.check(inputs)?;
                forward(&Call {
                    layer: self,
                    inputs,
                    mask: mask.first(),
                    switches,
                    context,
                    depends_on_mode: Cell::default(),
                })
            }
        };
        if let Some(notes) = inputs.first().and_then(|input| Notes::of(input.engine())) {
            notes.layers.borrow_mut().push(self.clone());
        }
        let outputs = self
            .prepare(inputs, switches)
            .and_then(|()| self.in_scope(inputs[0].engine(), &path, run));
        let outputs = outputs.map_err(|error| self.blame(error))?;
        self.warn_if_mask_is_lost(inputs, &outputs);
        self.penalise_activity(&outputs, context)?;
        Ok(outputs)
    }

    /// Sets a penalty on its outputs, which is divided by the batch size and added to the loss.
    pub fn set_activity_regularizer(&self, regularizer: impl Given<Option<Regularizer>>) {
        self.0
            .activity_regularizer
            .replace(regularizer.into_setting());
        self.revise();
    }

    /// Notes that plans of it are out of date.
    pub(in crate::nn) fn revise(&self) {
        self.0.revision.update(|revision| revision.wrapping_add(1));
    }

    fn penalise_activity(&self, outputs: &[Tensor], context: Context) -> Result<()> {
        let regularizer = self.0.activity_regularizer.borrow().clone();
        let Some((regularizer, losses)) = regularizer.zip(context.losses) else {
            return Ok(());
        };
        for output in outputs {
            let samples = match parallel::shard(output.engine()) {
                Some(shard) => shard.whole.into(),
                None => output.sizes().iter().next().unwrap_or(1.into()),
            };
            let penalty = regularizer.penalty(output)?.div(samples.max(1))?;
            losses.borrow_mut().push(penalty);
        }
        Ok(())
    }

    fn warn_if_mask_is_lost(&self, inputs: &[Tensor], outputs: &[Tensor]) {
        let is_masked = |tensors: &[Tensor]| tensors.iter().any(|tensor| tensor.mask().is_some());
        if !is_masked(inputs) || is_masked(outputs) {
            return;
        }
        let is_lost = match &self.0.body {
            Body::Single { definition, .. } => !definition.consumes_mask(),
            // The layers inside speak for themselves.
            Body::Network(network) => network.kind == Kind::Lambda && network.layers().is_empty(),
        };
        if is_lost && !self.0.has_warned_of_mask.replace(true) {
            inputs[0].engine().warn(format_args!(
                "{} layer {:?} is given a padding mask but does not support masking, so it and all \
                 that follows treat the padding as data",
                self.class_name(),
                self.name()
            ));
        }
    }

    /// Credits the operations of `body` to this layer, unless it is a loss or a metric.
    fn in_scope<R>(&self, engine: &Engine, path: &Rc<str>, body: impl FnOnce() -> R) -> R {
        let is_objective =
            matches!(&self.0.body, Body::Network(network) if network.kind == Kind::Objective);
        engine.within(
            Scope {
                name: (!is_objective).then(|| Rc::clone(path)),
                ..engine.scope()
            },
            body,
        )
    }

    /// [`forward`](Self::forward) with no options.
    pub(crate) fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        self.forward(inputs, Switches::default(), context)
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        match self.0.body {
            Body::Single { .. } => {
                error.within(format_args!("layer {}", self.name().escape_debug()))
            }
            Body::Network(_) => error,
        }
    }

    /// Declares the weights for batches of the given shapes, unless that has been done.
    /// They are the `stored` ones if there are any.
    pub(in crate::nn) fn build(
        &self,
        engine: &Engine,
        inputs: &[Shape],
        mut stored: Vec<Variable>,
    ) -> Result<()> {
        match &self.0.body {
            Body::Network(network) => network.build(
                engine,
                &[TensorType::of_input(Spec {
                    shape: inputs[0],
                    dtype: DType::F32,
                })?],
            ),
            Body::Single { built, .. } if built.get().is_some() => Ok(()),
            Body::Single { definition, built } => {
                definition.check()?;
                stored.reverse();
                let mut builder = Builder::new(engine, inputs, stored);
                builder.kernel_dtype = self.0.kernel_dtype.get();
                let forward = definition.build(&mut builder)?;
                built.get_or_init(|| Box::new((builder, forward)));
                self.name_weights();
                if !self.trainable() {
                    self.set_trainable(false);
                }
                Ok(())
            }
        }
    }

    pub(in crate::nn) fn definition(&self) -> Option<&dyn Stock> {
        if let Body::Single { definition, .. } = &self.0.body {
            Some(&**definition)
        } else {
            None
        }
    }

    pub(in crate::nn) fn built(&self) -> Option<&(Builder, Forward)> {
        if let Body::Single { built, .. } = &self.0.body {
            built.get().map(|built| &**built)
        } else {
            None
        }
    }
}

pub(crate) fn with_given_mask(x: &Tensor, mask: &Tensor) -> Result<Tensor> {
    ensure!(
        mask.rank() > 0 && x.sizes().may_start_with(mask.sizes()),
        Shape,
        "a mask of shape {} does not cover the first axes of {}",
        mask.sizes(),
        x.sizes();
        "a sequence's mask has the shape [batch, steps]"
    );
    Ok(x.with_mask(Some(&mask.astype(DType::Bool)?)))
}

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
