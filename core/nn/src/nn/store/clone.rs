//! Copying a model's architecture, by describing it and building that again.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{Loader, Part, Saver};
use crate::{
    RandomStream, Result, Variable,
    collect::TryVec,
    config::Value,
    ext::VariableExt,
    nn::{Builder, Model},
    program,
};

impl Model {
    /// A model of the same layers with new first weights, not compiled: Keras's `clone_model`. A
    /// variable that belongs to no layer is copied.
    pub fn clone_model(&self) -> Result<Self> {
        program::eagerly(self.engine(), || self.describe_and_build())
    }

    fn describe_and_build(&self) -> Result<Self> {
        let engine = self.engine();
        let mut fresh = BTreeMap::new();
        for layer in self.flatten() {
            if let (Some(definition), Some((built, _))) = (layer.definition(), layer.built()) {
                let mut builder = Builder::new(engine, &built.inputs, Vec::new());
                builder.kernel_dtype = built.kernel_dtype;
                drop(definition.build(&mut builder)?);
                let old = built
                    .weights
                    .iter()
                    .map(|weight| weight.variable.identity());
                fresh.extend(old.zip(builder.weights.into_iter().map(|weight| weight.variable)));
            }
            for kernel in layer.kernels() {
                if let Some(old) = kernel.adapter() {
                    let new = kernel.new_adapter(old.rank(), old.alpha)?;
                    fresh.extend([(old.a.identity(), new.a), (old.b.identity(), new.b)]);
                }
            }
        }

        let (config, saver) = Saver::of(self, &|_| Ok(Value::None))?;
        let variable = |(name, part)| {
            let variable = match part {
                Part::Constant(tensor) => Variable::adopting(&tensor)?,
                Part::Variable(old) => match fresh.remove(&old.identity()) {
                    Some(variable) => variable,
                    None if old.name().as_deref() == Some("random state") => {
                        RandomStream::new(engine, engine.next_seed())
                            .state()
                            .clone()
                    }
                    None => Variable::new(&old.value()?)?,
                },
            };
            Ok((name, variable))
        };
        Loader::new(engine, saver.parts.into_iter().map(variable).try_vec()?)
            .model(&Value::map(config), &|_, _, _| Ok(()))
    }
}
