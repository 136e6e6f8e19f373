//! The options that every layer takes, and a layer as the option of another.

use alloc::string::String;

use crate::{
    DType, Result, Shape,
    config::{Args, Class, Family, Parameter, Setting, Value},
    nn::{Layer, Model, Named, Regularizer, layers},
};

impl Family for Layer {
    const NAME: &'static str = "layer";
    const CLASSES: &'static [Class] = layers::CLASSES;
    const COMMON: &'static [Parameter] = &[
        Parameter::common(
            "name",
            "Its name. By default, layers are numbered within their model.",
            || Value::None,
        ),
        Parameter::common("trainable", "Whether training changes its weights.", || {
            Value::Bool(true)
        }),
        Parameter::common(
            "activity_regularizer",
            "A penalty on its output, divided by the batch size.",
            || Value::None,
        ),
        Parameter::common(
            "input_shape",
            "The shape of a sample, for the first layer of a `Sequential` with no `Input`.",
            || Value::None,
        ),
        Parameter::common("input_dim", "Short for `input_shape: [input_dim]`.", || {
            Value::None
        }),
        Parameter::common(
            "dtype",
            "The type of its weights, which must be `\"float32\"`.",
            || DType::F32.to_value(),
        ),
    ];

    fn configure(self, args: &Args) -> Result<Self> {
        let class = self.class_name();
        if let Some(name) = args.optional::<Option<String>>("name")?.flatten() {
            (&self).named(&name);
        }
        if let Some(trainable) = args.optional("trainable")? {
            self.set_trainable(trainable);
        }
        if let Some(regularizer) = args
            .optional::<Option<Regularizer>>("activity_regularizer")?
            .flatten()
        {
            // There, Keras also penalises each projection.
            let is_implemented = self
                .definition()
                .is_none_or(|it| !it.class().unimplemented.contains(&"activity_regularizer"));
            ensure!(
                is_implemented,
                Argument,
                "{class}'s option \"activity_regularizer\" is not implemented"
            );
            self.set_activity_regularizer(regularizer);
        }
        // An embedding's input_dim is its own option, and means something else.
        let width = args
            .optional::<Option<usize>>("input_dim")?
            .flatten()
            .filter(|_| class != "Embedding")
            .map(|width| Shape::new([width]))
            .transpose()?;
        let shape = args.optional::<Option<Shape>>("input_shape")?.flatten();
        ensure!(
            width.is_none() || shape.is_none(),
            Argument,
            "{class} was given both input_shape and input_dim"
        );
        self.0.input_shape.set(shape.or(width));
        let dtype = args
            .optional::<Option<DType>>("dtype")?
            .flatten()
            .unwrap_or(DType::F32);
        ensure!(
            dtype == DType::F32,
            Argument,
            "{class} with dtype {dtype} is not implemented";
            "layers compute in float32"
        );
        self.check_nesting().map(|()| self)
    }
}

impl Setting for Layer {
    fn from_value(value: &Value) -> Result<Self> {
        let model = || value.downcast::<Model>().map(Self::from);
        value
            .downcast()
            .cloned()
            .or_else(model)
            .ok_or_else(|| value.unexpected("a layer"))
    }

    fn to_value(&self) -> Value {
        Value::object(self.class_name(), self.clone())
    }
}
