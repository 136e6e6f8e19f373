//! What a kind of layer has to provide, and what its forward pass is given.

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};
use core::{
    any::Any,
    cell::{Cell, RefCell},
    ops::RangeInclusive,
};

use super::builder::Builder;
use crate::{
    Result, Tensor, Variable,
    config::Described,
    nn::{
        Layer,
        layers::{Recurrence, VocabularyLayer},
    },
};

/// A kind of layer: how to build one for an input. The stock layers implement this, and
/// [`Layer::custom`] takes your own.
pub trait Definition {
    /// Declares the weights, and returns the forward pass that uses them. It is called once, when
    /// the input's shape is known.
    fn build(&self, layer: &mut Builder) -> Result<Forward>;
}

/// A definition that is stored as its class and its options.
pub(in crate::nn) trait Stock: Definition + Described + Any {
    fn takes(&self) -> Takes {
        Takes::Inputs(1..=1)
    }

    /// Whether it takes an input's mask into account even when its output has none.
    fn consumes_mask(&self) -> bool {
        matches!(self.takes(), Takes::Sequence { .. } | Takes::Attention)
    }

    /// The layer that this one wraps.
    fn inner(&self) -> Option<&Layer> {
        None
    }

    /// The layers that its recorded programs apply.
    fn parts(&self) -> Vec<Layer> {
        Vec::new()
    }

    /// The variables that their plain operations use.
    fn variables(&self) -> Vec<Variable> {
        Vec::new()
    }

    fn check_can_be_stored(&self) -> Result<()> {
        Ok(())
    }

    /// Its settings, if it is recurrent.
    fn recurrence(&self) -> Option<Recurrence> {
        None
    }

    /// Learns from batches of data without training. `layer` is the one that it defines.
    fn adapt(&self, _layer: &Layer, _batches: Batches) -> Result<()> {
        bail!(
            Argument,
            "a {} layer has nothing to adapt",
            self.class().name;
            "adapt is for Normalization, Discretization, TextVectorization and the lookups"
        )
    }

    /// Itself, if it has a vocabulary.
    fn with_vocabulary(&self) -> Option<&dyn VocabularyLayer> {
        None
    }
}

/// What a layer adapts to.
pub(in crate::nn) type Batches<'a> = &'a mut dyn Iterator<Item = Result<Tensor>>;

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
    /// One tensor, and perhaps a mask that is broadcast against it.
    Logits,
}

/// A layer's forward pass, which gives its outputs.
pub type Forward = Box<dyn Fn(&Call) -> Result<Vec<Tensor>>>;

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
pub struct Call<'a> {
    pub(in crate::nn) layer: &'a Layer,
    pub(in crate::nn) inputs: &'a [Tensor],
    /// One that the caller gave, rather than one that came with an input.
    pub(in crate::nn) mask: Option<&'a Tensor>,
    pub(in crate::nn) switches: Switches,
    pub(in crate::nn) context: Context<'a>,
    /// Whether the pass has asked which mode it is in.
    pub(in crate::nn) depends_on_mode: Cell<bool>,
}

impl Call<'_> {
    /// The options of the layer as they are now, which `adapt` may have changed since it was built.
    pub(in crate::nn) fn options<T: Stock>(&self) -> &T {
        let definition = self.layer.definition().map(|it| it as &dyn Any);
        definition
            .and_then(<dyn Any>::downcast_ref)
            .expect("a class asks for its own options")
    }

    /// The layer's inputs, each with its [mask](Tensor::mask).
    pub fn inputs(&self) -> &[Tensor] {
        self.inputs
    }

    /// Whether this pass is for training. The layers that it applies follow that by themselves.
    pub fn training(&self) -> bool {
        self.depends_on_mode.set(true);
        self.context.training
    }

    /// Adds the sum of `term` to the loss of the model that the layer is in.
    pub fn add_loss(&self, term: &Tensor) {
        if let Some(losses) = self.context.losses {
            losses.borrow_mut().push(term.clone());
        }
    }
}

/// What holds for a whole model's forward pass.
#[derive(Clone, Copy, Default)]
pub(crate) struct Context<'a> {
    pub training: bool,
    /// Whether augmentation layers act even outside training.
    pub augments: bool,
    /// Where the terms of `add_loss` go, if anyone wants them.
    pub losses: Option<&'a RefCell<Vec<Tensor>>>,
    /// Under data parallelism, which inputs have only this rank's rows. By default all do.
    pub sharded: Option<&'a [bool]>,
    /// The layer whose forward pass this is a part of, with its name in profiles.
    pub parent: Option<(&'a Layer, &'a Rc<str>)>,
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
