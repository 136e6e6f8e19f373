//! What a recorded function has used, so that its plan is not replayed once that has changed.

use alloc::{
    boxed::Box,
    rc::{Rc, Weak},
    vec::Vec,
};
use core::{any::Any, cell::RefCell};

use super::{Body, Layer, State};
use crate::{Engine, Variable, ext::EngineExt, host::is_observed};

/// Gathered while a user's step is recorded.
#[derive(Default)]
pub(crate) struct Notes {
    /// Whether every layer runs in inference mode, whatever the step asks for.
    pub is_validating: bool,

    /// Each layer that has run, and those of them that the step applied itself.
    pub layers: RefCell<Vec<Layer>>,
    pub applied: RefCell<Vec<Layer>>,
    /// The optimizers and the metrics, of which a layer knows nothing.
    others: RefCell<Vec<Box<dyn Any>>>,
}

impl Notes {
    pub fn new(is_validating: bool) -> Rc<Self> {
        Rc::new(Self {
            is_validating,
            ..Self::default()
        })
    }

    /// Gathers what `body` uses.
    pub fn during<R>(self: &Rc<Self>, engine: &Engine, body: impl FnOnce() -> R) -> R {
        engine.with_context(Some(self.clone()), body)
    }

    /// Notes a handle, unless it is known.
    pub fn add<T: Any + Clone + PartialEq>(&self, handle: &T) {
        if !self.all::<T>().contains(handle) {
            self.others.borrow_mut().push(Box::new(handle.clone()));
        }
    }

    /// The handles of one type, in the order of their first use.
    pub fn all<T: Any + Clone>(&self) -> Vec<T> {
        self.others
            .borrow()
            .iter()
            .filter_map(|it| it.downcast_ref().cloned())
            .collect()
    }
    /// Those of the step that is being recorded on `engine`.
    pub fn of(engine: &Engine) -> Option<Rc<Self>> {
        engine.context()?.downcast().ok()
    }
}

/// The settings that a plan depends on. It keeps no layer alive.
pub(crate) struct PlanSettings {
    layers: Vec<(Weak<State>, Settings)>,
    /// Each with whether it was trainable.
    variables: Vec<(Variable, bool)>,
    is_observed: bool,
}

#[derive(PartialEq)]
struct Settings {
    trainable: bool,
    revision: u32,
}

impl State {
    fn settings(&self) -> Settings {
        let revision = match &self.body {
            Body::Network(network) => network.revision.get(),
            Body::Single { .. } => 0,
        };
        Settings {
            trainable: self.trainable.get(),
            revision: revision.wrapping_add(self.revision.get()),
        }
    }
}

impl PlanSettings {
    pub fn of(
        engine: &Engine,
        layers: &[Layer],
        variables: impl Iterator<Item = Variable>,
    ) -> Self {
        Self {
            layers: layers
                .iter()
                .map(|layer| (Rc::downgrade(&layer.0), layer.0.settings()))
                .collect(),
            variables: variables
                .map(|variable| (variable.clone(), variable.trainable()))
                .collect(),
            is_observed: is_observed(engine),
        }
    }

    pub fn are_unchanged(&self, engine: &Engine) -> bool {
        self.is_observed == is_observed(engine)
            && self
                .variables
                .iter()
                .all(|(variable, then)| variable.trainable() == *then)
            && self.layers.iter().all(|(layer, then)| {
                layer
                    .upgrade()
                    .is_none_or(|layer| layer.settings() == *then)
            })
    }
}
