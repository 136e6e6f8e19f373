//! What training keeps in a model, which knows nothing of its types.

use alloc::{boxed::Box, format, rc::Rc, vec::Vec};
use core::{
    any::Any,
    cell::{Cell, RefCell},
};

use super::{
    Model,
    network::{Attached, Kind},
};
use crate::{Engine, Variable, nn::Layer};

impl Model {
    pub(crate) fn attached(&self) -> &RefCell<Option<Attached>> {
        &self.network().compiled
    }

    /// Notes that plans of it are out of date.
    pub(crate) fn revise(&self) {
        self.network().revise();
    }

    /// Keeps `value` until it is taken or the model is revised.
    pub(crate) fn keep(&self, value: impl Any) {
        let mut kept = self.network().kept.borrow_mut();
        kept.retain(|other| (**other).type_id() != value.type_id());
        kept.push(Box::new(value));
    }

    pub(crate) fn take_kept<T: Any>(&self) -> Option<Box<T>> {
        let mut kept = self.network().kept.borrow_mut();
        let index = kept.iter().position(|value| value.is::<T>())?;
        kept.swap_remove(index).downcast().ok()
    }

    /// Has [`stop_flag`](Self::stop_flag) give `flag`, for it and the models in it, while that
    /// lives.
    pub(crate) fn lend_stop_flag(&self, flag: &Rc<Cell<bool>>) {
        let members = if self.is_step() {
            self.layers()
        } else {
            Vec::new()
        };
        for model in members
            .iter()
            .filter_map(Layer::as_model)
            .chain([self.clone()])
        {
            model.network().stop.replace(Rc::downgrade(flag));
        }
    }

    pub(crate) fn stop_flag(&self) -> Option<Rc<Cell<bool>>> {
        self.network().stop.borrow().upgrade()
    }

    /// A model that only holds what a user's step trains.
    pub(crate) fn of_step(engine: &Engine) -> Self {
        Self::of_kind(engine, Kind::Step)
    }

    pub(crate) fn is_step(&self) -> bool {
        self.network().kind == Kind::Step
    }

    /// Itself, or the model that a step trains if that is all that it trains.
    pub(crate) fn for_callbacks(&self) -> Self {
        if self.is_step()
            && self.loose().borrow().is_empty()
            && let [only] = &self.layers()[..]
            && let Some(model) = only.as_model().filter(|model| !model.is_function())
        {
            return model;
        }
        self.clone()
    }

    /// Adds a layer that a step applies, unless it has it.
    pub(crate) fn hold(&self, layer: &Layer) {
        if self.flatten().contains(layer) {
            return;
        }
        let mut members = self.network().members.borrow_mut();
        let mut name = layer.name();
        while members.get(&name).is_some() {
            name = format!("{name}_{}", members.layers.len());
        }
        members.push_as_it_is(name, layer);
    }

    /// A step's variables that belong to no layer.
    pub(crate) fn loose(&self) -> &RefCell<Vec<Variable>> {
        &self.network().loose
    }
}
