//! What layers are called. A name that the user did not choose is numbered within its model, never
//! globally.

use alloc::{collections::BTreeMap, format, rc::Rc, string::String, vec::Vec};
use core::iter::successors;

use super::{Body, Layer, definition::Stock, kernel::Kernel};
use crate::{Result, collect::sorted_by};

#[derive(Clone)]
pub(in crate::nn) struct Name {
    pub text: Rc<str>,
    pub giver: Giver,
}

/// Who gave a name.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::nn) enum Giver {
    /// No one yet, so it follows from the class.
    Class,
    Model,
    User,
}

impl Name {
    pub fn of_class(class: &str) -> Self {
        Self {
            text: snake_case(class).into(),
            giver: Giver::Class,
        }
    }
}

/// Keras's name for the first layer of a class: `MaxPooling2D` gives `max_pooling2d`.
fn snake_case(class: &str) -> String {
    let letters = class.as_bytes();
    let mut name = String::with_capacity(2 * class.len());
    for (at, letter) in class.char_indices() {
        let is_lowercase = |at: usize| letters.get(at).is_some_and(u8::is_ascii_lowercase);
        let starts_word =
            at > 0 && letter.is_ascii_uppercase() && (is_lowercase(at - 1) || is_lowercase(at + 1));
        name.extend(starts_word.then_some('_'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}

impl Layer {
    /// The name that it was given, or else one such as `dense_1` from the first model that it
    /// joined.
    pub fn name(&self) -> String {
        (*self.0.name.borrow().text).into()
    }

    /// Its name in profiles, as `summary` has it, after those of the models that it is nested in: `encoder/dense_1`.
    /// The parts of a stock layer count as that layer.
    pub(super) fn path(&self, parent: Option<(&Layer, &Rc<str>)>) -> Rc<str> {
        let Some((parent, parent_path)) = parent else {
            return self.0.name.borrow().text.clone();
        };
        let Body::Network(network) = &parent.0.body else {
            return Rc::clone(parent_path);
        };
        let name = network.name_of(self);
        // Only an outermost model is left with its class's name, and that tells nothing apart.
        if parent.0.name.borrow().giver == Giver::Class {
            name.into()
        } else {
            format!("{parent_path}/{name}").into()
        }
    }

    pub(in crate::nn) fn rename(&self, text: &str, giver: Giver) {
        self.0.name.replace(Name {
            text: text.into(),
            giver,
        });
        self.name_weights();
    }

    fn chosen_name(&self) -> Option<String> {
        (self.0.name.borrow().giver == Giver::User).then(|| self.name())
    }

    /// Takes the name that a model made up, unless another model has named it.
    pub(in crate::nn) fn offer_name(&self, name: &str) {
        let Name { text, giver } = self.0.name.borrow().clone();
        match giver {
            Giver::Class => self.rename(name, Giver::Model),
            Giver::User if *text != *name && self.is_users_own() => self.rename(name, Giver::User),
            Giver::User | Giver::Model => {}
        }
    }

    fn is_users_own(&self) -> bool {
        self.class_name() == "Layer"
    }

    pub(in crate::nn) fn name_weights(&self) {
        let name = self.0.name.borrow();
        let rename = |layer: &Layer, prefix: &str| {
            for weight in layer.own_weights() {
                weight
                    .variable
                    .set_name(&[prefix, "/", &weight.name].concat());
            }
            layer.kernels().iter().for_each(Kernel::name_adapter);
        };
        for layer in successors(Some(self), |layer| layer.inner()) {
            rename(layer, &name.text);
        }
        for part in self
            .definition()
            .map_or(Vec::new(), Stock::parts)
            .iter()
            .flat_map(Layer::flatten)
        {
            rename(&part, &[&name.text, "/", &part.name()].concat());
        }
    }
}

/// Gives a name to anything that converts into a layer.
pub trait Named: Into<Layer> {
    /// The layer, called `name` in summaries, memory reports and
    /// [`Model::get_layer`](crate::nn::Model::get_layer).
    fn named(self, name: &str) -> Layer {
        let layer = self.into();
        layer.rename(name, Giver::User);
        layer
    }
}

impl<T: Into<Layer>> Named for T {}

/// A model's layers, each with a name that is unique within the model.
#[derive(Default)]
pub(in crate::nn) struct Members {
    pub layers: Vec<(String, Layer)>,
    /// Places among the layers, by name and by identity.
    by_name: BTreeMap<String, usize>,
    by_identity: BTreeMap<usize, usize>,
    /// For each class's name, the lowest number that may be free.
    counts: BTreeMap<String, usize>,
}

impl Members {
    pub fn get(&self, name: &str) -> Option<&Layer> {
        Some(&self.layers[*self.by_name.get(name)?].1)
    }

    pub fn name_of(&self, layer: &Layer) -> Option<&String> {
        Some(&self.layers[*self.by_identity.get(&layer.identity())?].0)
    }

    /// A name for `layer` that no other member has, nor any of `reserved`.
    pub fn name_for(&mut self, layer: &Layer, reserved: &[String]) -> Result<String> {
        if let Some(name) = self.name_of(layer) {
            return Ok(name.clone());
        }
        let base = match layer.chosen_name() {
            Some(name) if self.get(&name).is_none() => return Ok(name),
            // The name of a user's own layer does the work of a class's name, so it may be repeated.
            Some(name) if layer.is_users_own() => name,
            Some(name) => bail!(Argument, "two layers of one model are both named {name:?}"),
            None => snake_case(layer.class_name()),
        };
        let is_free = |name: &String| !self.by_name.contains_key(name) && !reserved.contains(name);
        if is_free(&base) && !self.counts.contains_key(&base) {
            return Ok(base);
        }
        let count = self.counts.entry(base.clone()).or_insert(1);
        loop {
            let name = format!("{base}_{count}");
            if is_free(&name) {
                return Ok(name);
            }
            *count += 1;
        }
    }

    pub fn push(&mut self, name: String, layer: &Layer) {
        layer.offer_name(&name);
        self.push_as_it_is(name, layer);
    }

    /// Leaves the layer's own name alone.
    pub fn push_as_it_is(&mut self, name: String, layer: &Layer) {
        self.by_name.insert(name.clone(), self.layers.len());
        self.by_identity.insert(layer.identity(), self.layers.len());
        self.layers.push((name, layer.clone()));
    }

    /// Takes in those of `layers` that are new, in that order. Their names are numbered as they
    /// were first applied.
    pub fn admit(&mut self, layers: &[Layer]) -> Result<()> {
        let reserved: Vec<String> = layers.iter().filter_map(Layer::chosen_name).collect();
        let known = self.layers.len();
        let mut firsts = Vec::new();
        for index in sorted_by(0..layers.len(), |&index| {
            layers[index].0.first_use.get().unwrap_or(0) as usize
        }) {
            if self.name_of(&layers[index]).is_none() {
                let name = self.name_for(&layers[index], &reserved)?;
                self.push(name, &layers[index]);
                firsts.push(index);
            }
        }
        if firsts.is_sorted() {
            return Ok(());
        }
        for (_, (name, layer)) in sorted_by(
            firsts.into_iter().zip(self.layers.split_off(known)),
            |entry| entry.0,
        ) {
            self.push(name, &layer);
        }
        Ok(())
    }
}
