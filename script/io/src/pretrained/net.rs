//! The layers that the families are written in. Each is named after its module in a checkpoint.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use nnscript_core::nn::initializers::RandomNormal;
use nnscript_core::nn::{
    Activation, Apply, Builder, Definition, Dense, Dropout, Embedding, Forward, Layer,
    LayerNormalization, Model, Named, Positions, Weight,
};
use nnscript_core::ops::{self, AttentionOptions};
use nnscript_core::{DType, Engine, OPEN, Result, Tensor};

use super::config::Config;
use super::generate::Pass;
use crate::errors;

/// A model in the making.
pub(super) struct Net<'a> {
    pub engine: &'a Engine,
    pub config: &'a Config,
    /// What the names of the modules below the head start with.
    pub base: &'static str,
    /// Whether the dense layers and the embeddings below the head are frozen in `bfloat16`.
    pub in_bfloat16: bool,
    /// With this, no model is made: the layers of one that exists are run on some tokens.
    pub pass: Option<&'a Pass<'a>>,
    inputs: RefCell<Vec<Tensor>>,
    /// The most tokens in a row.
    max_length: Cell<usize>,
    is_at_head: Cell<bool>,
    head: RefCell<BTreeSet<String>>,
}

impl<'a> Net<'a> {
    pub fn new(engine: &'a Engine, config: &'a Config, base: &'static str) -> Self {
        Self {
            engine,
            config,
            base,
            in_bfloat16: false,
            pass: None,
            inputs: RefCell::default(),
            max_length: Cell::default(),
            is_at_head: Cell::default(),
            head: RefCell::default(),
        }
    }

    /// The model, and the names of its head's layers.
    pub fn finish(self, output: &Tensor) -> Result<(Model, BTreeSet<String>)> {
        let model = Model::joining(&self.inputs.borrow(), std::slice::from_ref(output))?;
        for (index, name) in model.input_names().iter().enumerate() {
            match name.as_deref() {
                Some("attention_mask") => {
                    model.set_input_default(index, 1.0)?;
                    model.set_padding_mask(index, self.max_length.get())?;
                }
                Some("token_type_ids") => model.set_input_default(index, 0.0)?,
                _ => {}
            }
        }
        Ok((model, self.head.into_inner()))
    }

    /// The layers from here on may be missing from the checkpoint.
    pub fn start_head(&self) {
        self.is_at_head.set(true);
    }

    pub fn input(&self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let input = self.engine.input_with(shape, dtype, Some(name), None)?;
        self.inputs.borrow_mut().push(input.clone());
        Ok(input)
    }

    /// An input with a number for each token.
    pub fn tokens(&self, name: &str) -> Result<Tensor> {
        match self.pass {
            Some(pass) if name == "input_ids" => Ok(pass.ids.clone()),
            Some(pass) => Ok(pass.mask.clone()),
            None => self.input(name, &[OPEN], DType::I32),
        }
    }

    fn layer(&self, name: &str, new: impl Into<Layer>) -> Result<Layer> {
        if let Some(pass) = self.pass {
            return pass.model.get_layer(name);
        }
        let layer = new.into().named(name);
        if self.is_at_head.get() {
            self.head.borrow_mut().insert(name.into());
        } else if self.in_bfloat16 && matches!(layer.class_name(), "Dense" | "Embedding") {
            layer.freeze_in_bfloat16()?;
        }
        Ok(layer)
    }

    pub fn apply(&self, name: &str, layer: impl Into<Layer>, x: &Tensor) -> Result<Tensor> {
        self.layer(name, layer)?.apply(x)
    }

    pub fn linear(&self, name: &str, units: usize, use_bias: bool, x: &Tensor) -> Result<Tensor> {
        let first_values =
            RandomNormal::new().stddev(self.config.number("initializer_range", 0.02)?);
        self.apply(
            name,
            Dense::new(units)
                .use_bias(use_bias)
                .kernel_initializer(first_values),
            x,
        )
    }

    pub fn dense(&self, name: &str, units: usize, x: &Tensor) -> Result<Tensor> {
        self.linear(name, units, true, x)
    }

    /// A dense layer with an output for each class.
    pub fn classifier(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        self.dense(name, self.config.labels()?.len(), x)
    }

    pub fn embedding(&self, name: &str, rows: usize, width: usize) -> Result<Layer> {
        self.layer(name, Embedding::new(rows, width))
    }

    /// The place of each token, in rows of at most `limit`.
    pub fn positions(&self, limit: usize, ids: &Tensor) -> Result<Tensor> {
        self.max_length.set(limit);
        match self.pass {
            Some(pass) => pass.positions(limit),
            None => self.apply("positions", Positions::new(limit), ids),
        }
    }

    pub fn layer_norm(&self, name: &str, epsilon: f64, x: &Tensor) -> Result<Tensor> {
        self.apply(name, LayerNormalization::new().epsilon(epsilon), x)
    }

    pub fn dropout(&self, rate: f64, x: &Tensor) -> Result<Tensor> {
        if rate == 0.0 || self.pass.is_some() {
            return Ok(x.clone());
        }
        Layer::from(Dropout::new(rate)).apply(x)
    }

    /// Two dense layers, out to `inner` features and back.
    pub fn feed_forward(
        &self,
        names: [&str; 2],
        inner: usize,
        activation: Activation,
        x: &Tensor,
    ) -> Result<Tensor> {
        let hidden = activation.apply(&self.dense(names[0], inner, x)?)?;
        self.dense(names[1], x.shape()[x.rank() - 1], &hidden)
    }

    /// A weight of shape `[1, ..]` that belongs to no module, for each sample of `x`.
    pub fn parameter(&self, name: &str, shape: [usize; 3], x: &Tensor) -> Result<Tensor> {
        self.apply(name, Layer::custom(ForEachSample(shape)), x)
    }

    /// From `[batch, steps, heads * size]` to `[batch, steps, heads, size]`.
    pub fn split_heads(&self, heads: usize, x: &Tensor) -> Result<Tensor> {
        let width = x.shape()[2];
        if !width.is_multiple_of(heads) {
            return Err(errors::file(format!(
                "its {heads} heads do not divide its {width} features"
            )));
        }
        x.reshape_to(x.sizes().splice(2..3, [heads, width / heads])?)
    }

    /// Attention of a query, a key and a value that are split into heads, with the heads joined again.
    /// `mask` is zero where a token is padding.
    pub fn attend(
        &self,
        name: &str,
        how: Attend,
        operands: [Tensor; 3],
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mixed = if let Some(pass) = self.pass {
            pass.attend(name, operands)?
        } else {
            let inputs = Vec::from_iter(operands.into_iter().chain(mask.cloned()));
            Layer::custom(how)
                .named(name)
                .apply_all(&inputs, Apply::default())?
                .swap_remove(0)
        };
        mixed.reshape_to(mixed.sizes().splice(2..4, [mixed.sizes().product(2..4)])?)
    }

    /// The logits of the next token. Unless the configuration unties them, the kernel is `table`'s.
    pub fn language_head(
        &self,
        table: &Layer,
        is_usually_tied: bool,
        x: &Tensor,
    ) -> Result<Tensor> {
        let x = &if self.pass.is_some() {
            x.slice(1, -1..)?
        } else {
            x.clone()
        };
        let table = table.weights().swap_remove(0);
        if !self.config.flag("tie_word_embeddings", is_usually_tied)? {
            return self.linear("lm_head", table.shape()[0], false, x);
        }
        let tied = Layer::lambda(self.engine, move |x| {
            let kernel = table.value()?.astype(DType::F32)?.transpose()?;
            Ok(vec![x[0].matmul(&kernel)?])
        });
        self.apply("lm_head", tied, x)
    }

    /// The state of each row's last token that is not padding.
    pub fn last_token(&self, x: &Tensor, positions: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let last = mask.not_equal(0)?.select(positions, 0)?.argmax(1)?;
        ops::take_along_axis(x, &last.expand_dims(1)?.expand_dims(2)?, 1)?.squeeze_axis(1)
    }
}

/// The options of attention.
#[derive(Clone, Copy)]
pub(super) struct Attend {
    pub is_causal: bool,
    pub dropout: f64,
}

impl Definition for Attend {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self { is_causal, dropout } = *self;
        Ok(Box::new(move |call| {
            let inputs = call.inputs();
            let mut options = AttentionOptions::default();
            options.is_causal = is_causal;
            if dropout > 0.0 && call.training() {
                options.dropout = dropout;
            }
            options.mask = inputs
                .get(3)
                .map(|mask| mask.expand_dims(1)?.expand_dims(1))
                .transpose()?;
            Ok(vec![ops::dot_product_attention(
                &inputs[0], &inputs[1], &inputs[2], &options,
            )?])
        }))
    }
}

struct ForEachSample([usize; 3]);

impl Definition for ForEachSample {
    fn build(&self, layer: &mut Builder) -> Result<Forward> {
        let weight = layer.add_weight(Weight::new("weight", self.0))?;
        Ok(Box::new(move |call| {
            let value = weight.value()?;
            Ok(vec![value.broadcast_to(
                value.sizes().with(0, call.inputs()[0].size_of(0)?)?,
            )?])
        }))
    }
}
