//! `Layer`, and what its closures can call.

use nnscript_core::nn::{
    self, Builder, Constraint, Definition, Forward, Initializer, Layer, Regularizer, Weight,
};
use nnscript_core::{Sizes, Tensor, Variable};
use rhai::{Dynamic, FnPtr};

use super::RecordedClosure;
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::classes::setting;
use crate::bindings::calls::convert::{self, Tensors, one_or_array};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::models::building::finish_layer;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::captured_values::{for_model, takes};
use crate::rhai_workarounds::stored_site::StoredSite;

/// A closure of a custom layer that is running.
pub(crate) enum LayerFrame {
    Building(Box<Builder>),
    /// With the terms of `add_loss` so far.
    Forward(Vec<Tensor>),
}

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "Layer(build, #{ name, trainable: true })",
            "A layer of your own. `|shape| ..` runs once, makes its weights and inner layers, and \
             gives the forward pass: `|x| ..` or `|x, training| ..`, which is recorded.",
            |call| {
                let definition = ScriptLayer {
                    site: StoredSite::new(call.site),
                    build: for_model(call.site.run, call.get("build")?),
                };
                let layer = finish_layer(call, Layer::custom(definition))?;
                layer.set_trainable(call.get("trainable")?);
                Ok(layer)
            },
        ),
        function(
            "weight(shape, #{ initializer: \"glorot_uniform\", trainable: true, regularizer, \
             constraint, name: \"weight\" })",
            "A `Variable` of the `Layer` that is being built.",
            weight,
        ),
        function(
            "add_loss(term)",
            "In a `Layer`'s forward pass, adds the sum of a tensor to the model's loss.",
            |call| {
                let term = call.get("term")?;
                let mut frames = call.site.run.layer_frames.borrow_mut();
                let Some(LayerFrame::Forward(losses)) = frames.last_mut() else {
                    return Err(Fault::argument(
                        "add_loss(term) is for the forward pass of a Layer",
                    )
                    .help("elsewhere, write model.add_loss(term)"));
                };
                losses.push(term);
                Ok(())
            },
        ),
    ]
}

fn weight(call: &Call) -> Result<Variable> {
    let weight = Weight::new(
        &call.get::<String>("name")?,
        &*call.get::<Sizes>("shape")?.shape(),
    )
    .initializer(setting::<Initializer>(
        call,
        "initializer",
        &call.get("initializer")?,
    )?)
    .regularizer(setting::<Option<Regularizer>>(
        call,
        "regularizer",
        &call.get("regularizer")?,
    )?)
    .constraint(setting::<Option<Constraint>>(
        call,
        "constraint",
        &call.get("constraint")?,
    )?)
    .trainable(call.get("trainable")?);
    // The frame is taken out meanwhile, since an option may be a closure that runs now.
    let frames = &call.site.run.layer_frames;
    let frame = frames
        .borrow_mut()
        .pop_if(|frame| matches!(frame, LayerFrame::Building(_)));
    let Some(LayerFrame::Building(mut builder)) = frame else {
        return Err(
            Fault::argument("a weight can only be made while a Layer is built")
                .help("make it in the outer closure of Layer(|shape| ..), or use a Variable"),
        );
    };
    let variable = builder.add_weight(weight);
    frames.borrow_mut().push(LayerFrame::Building(builder));
    Ok(variable?)
}

/// Runs `body` in `frame`, and gives the frame back.
fn within<T>(
    site: Site,
    frame: LayerFrame,
    body: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<LayerFrame>)> {
    site.run.layer_frames.borrow_mut().push(frame);
    let result = body();
    let frame = site.run.layer_frames.borrow_mut().pop();
    Ok((result?, frame))
}

struct ScriptLayer {
    site: StoredSite,
    build: FnPtr,
}

impl Definition for ScriptLayer {
    fn build(&self, layer: &mut Builder) -> nnscript_core::Result<Forward> {
        let forward = self.site.enter(|site| {
            let shapes: Dynamic = match layer.input_shapes() {
                &[only] => convert::shape(only).into(),
                several => several
                    .iter()
                    .map(|&shape| Dynamic::from(convert::shape(shape)))
                    .collect(),
            };
            let arguments = if takes(site.run, &self.build, 0) {
                vec![]
            } else {
                vec![shapes]
            };
            let frame = LayerFrame::Building(Box::new(layer.clone()));
            let (forward, frame) = within(site, frame, || {
                site.invoke(&self.build, "|shape|", arguments)
            })?;
            if let Some(LayerFrame::Building(built)) = frame {
                *layer = *built;
            }
            let forward = site
                .convert(&forward, "what a Layer's first closure gives")
                .map_err(|fault| fault.help("end it with the forward pass, |x| .."))?;
            Ok(RecordedClosure::new(site, forward, "a Layer"))
        })?;
        Ok(Box::new(move |call| {
            forward.record(|site, closure| run_forward(site, closure, call))
        }))
    }
}

fn run_forward(site: Site, closure: &FnPtr, call: &nn::Call) -> Result<Vec<Tensor>> {
    let mut arguments = vec![one_or_array(call.inputs().to_vec())];
    if takes(site.run, closure, 2) {
        arguments.push(call.training().into());
    }
    let (outputs, frame) = within(site, LayerFrame::Forward(Vec::new()), || {
        site.invoke(closure, "|x| or |x, training|", arguments)
    })?;
    if let Some(LayerFrame::Forward(losses)) = frame {
        losses.iter().for_each(|term| call.add_loss(term));
    }
    Ok(site
        .convert::<Tensors>(&outputs, "what a Layer's forward pass gives")?
        .0)
}
