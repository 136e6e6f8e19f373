//! A function of the user's as an option: of a weight, of the step count, or an update rule.

use alloc::{boxed::Box, rc::Rc, vec::Vec};

use super::layer::{Custom, Programs};
use crate::{
    Engine, Result, Spec, Tensor,
    config::{Closure, Function, Setting, Sizing, Value},
    nn::{Builder, Definition, Forward, Layer, Named},
    op::TensorType,
    program,
};

struct Weightless(Rc<Function>);

impl Definition for Weightless {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let function = self.0.clone();
        Ok(Box::new(move |call| function(call.inputs())))
    }
}

fn layer_of(function: Rc<Function>, sizing: Sizing) -> Layer {
    let layer = Layer::of(Custom::new(Programs::of(
        Box::new(Weightless(function)),
        sizing,
    )));
    layer.named(if sizing == Sizing::Batch {
        "activation"
    } else {
        "function"
    })
}

/// For [`Closure::to_layer`].
pub(crate) fn function_as_layer(function: Rc<Function>, sizing: Sizing) -> Value {
    layer_of(function, sizing).to_value()
}

/// A function that is traced for each shape that it meets, and stored as those programs.
#[derive(Clone, Debug)]
pub struct TracedFunction(pub(crate) Layer);

impl TracedFunction {
    pub(crate) fn new(function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'static) -> Self {
        Self(layer_of(Rc::new(function), Sizing::Exact))
    }

    /// A function from one tensor to one.
    pub(crate) fn unary(function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Self {
        Self::new(move |inputs| Ok(alloc::vec![function(&inputs[0])?]))
    }

    pub(crate) fn of_closure(closure: &Closure, parameters: &'static str) -> Self {
        Self(closure.unary(parameters, Sizing::Exact))
    }

    pub(crate) fn apply_all(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.0.apply_all(inputs, Default::default())
    }

    pub(crate) fn apply(&self, input: &Tensor) -> Result<Tensor> {
        self.0.apply(input)
    }

    /// Traces it for such inputs now, so that mistakes show early and it can be saved. Gives
    /// symbols of its outputs.
    pub(crate) fn prepare(&self, engine: &Engine, specs: &[Spec]) -> Result<Vec<Tensor>> {
        let input = |&spec| {
            Ok(program::input_of_type(
                engine,
                TensorType::of_input(spec)?,
                None,
            ))
        };
        self.apply_all(&specs.iter().map(input).collect::<Result<Vec<_>>>()?)
    }
}

impl Setting for TracedFunction {
    fn from_value(value: &Value) -> Result<Self> {
        Layer::from_value(value).map(Self)
    }

    fn to_value(&self) -> Value {
        self.0.to_value()
    }
}
