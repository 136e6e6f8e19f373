//! What a binding to another language or an exporter needs: every class with its options, and a
//! model as a flat program.

use alloc::vec::Vec;

use crate::{
    OPEN, Result,
    collect::TryVec,
    config::Family,
    nn::{Context, Initializer, Layer, Model, Regularizer},
    op::TensorType,
    program::{self, Program},
    train::{Loss, Metric, Monitor, Optimizer, Schedule},
};
pub use crate::{
    config::{
        class::{Class, Parameter},
        names::{choose, nearest, same_name},
        setting::Setting,
    },
    train::{
        callbacks::best::Best,
        data::{data_from_loader, order::Order},
    },
};

/// Every class there is, family by family.
pub fn classes() -> impl Iterator<Item = &'static Class> {
    let of_models = [Layer::CLASSES, Initializer::CLASSES, Regularizer::CLASSES];
    let of_training = [
        Optimizer::CLASSES,
        Schedule::CLASSES,
        Loss::CLASSES,
        Metric::CLASSES,
        Monitor::CLASSES,
    ];
    of_models.into_iter().chain(of_training).flatten()
}

/// What a model computes outside training, with its layers and masks spelled out as operations.
///
/// The sizes that its inputs leave open stay open, and all inputs share one batch size.
pub fn inference_program(model: &Model) -> Result<Program> {
    let specs = Vec::from_iter(model.inputs().iter().map(|input| input.spec()));
    ensure!(
        !specs.is_empty(),
        Argument,
        "it does not know the shape of its input yet";
        "start it with Input(shape)"
    );
    model.prepare(&specs)?;
    let mut types = specs.into_iter().map(TensorType::of_input).try_vec()?;
    let batch = types[0].sizes.iter().next();
    if let Some(batch) = batch {
        for ty in types
            .iter_mut()
            .filter(|ty| ty.shape().first() == Some(&OPEN))
        {
            ty.sizes = ty.sizes.with(0, &batch)?;
        }
    }
    program::record(model.engine(), &types, |inputs| {
        model.run(inputs, Context::default())
    })
}
