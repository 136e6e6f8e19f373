//! The architectures, one to a file. The defaults of their settings are those of transformers.

mod bert;
mod distilbert;
mod gpt2;
mod llama;
mod resnet;
mod roberta;
mod vit;

use nnscript_core::{Result, Tensor};
use serde_json::{Value as Json, json};

use super::Task;
use super::config::Config;
use super::net::Net;
use crate::{errors, names};

const ALL: [&Family; 7] = [
    &bert::FAMILY,
    &distilbert::FAMILY,
    &roberta::FAMILY,
    &gpt2::FAMILY,
    &llama::FAMILY,
    &vit::FAMILY,
    &resnet::FAMILY,
];

pub(super) struct Family {
    model_type: &'static str,
    /// What a model with a head puts before the names of the rest.
    pub prefix: &'static str,
    /// transformers' class for each task that it has.
    classes: &'static [(Task, &'static str)],
    /// Makes the inputs and the layers, and returns the output.
    pub build: fn(&Net, Task) -> Result<Tensor>,
}

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let model_type = config.text("model_type", "")?;
        let Some(family) = ALL
            .into_iter()
            .find(|family| family.model_type == model_type)
        else {
            let why = format!(
                "its model_type is {}, which nnscript does not implement",
                names::quoted(model_type)
            );
            return Err(errors::file(why)
                .with_help(format!("it has {:?}", ALL.map(|family| family.model_type))));
        };
        config.require("quantization_config", Json::Null)?;
        config.require("pruned_heads", json!({}))?;
        config.require("add_cross_attention", false)?;
        Ok(family)
    }

    /// The task that a checkpoint was saved for.
    pub fn task_of(&self, config: &Config) -> Task {
        let saved = config
            .get("architectures")
            .and_then(|classes| classes[0].as_str());
        let known = self.classes.iter().find(|(_, class)| Some(*class) == saved);
        known.map_or(Task::Features, |&(task, _)| task)
    }

    pub fn class_for(&self, task: Task) -> Result<&'static str> {
        let known = self.classes.iter().find(|(known, _)| *known == task);
        known.map(|&(_, class)| class).ok_or_else(|| {
            let tasks = Vec::from_iter(self.classes.iter().map(|(task, _)| task.name()));
            errors::argument(format!(
                "a {} model has no head for the task {:?}",
                self.model_type,
                task.name()
            ))
            .with_help(format!("its tasks are {tasks:?}"))
        })
    }

    pub fn prefix_for(&self, task: Task) -> &'static str {
        if task == Task::Features {
            ""
        } else {
            self.prefix
        }
    }
}
