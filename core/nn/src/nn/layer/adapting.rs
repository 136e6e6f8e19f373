//! Layers that learn from data without training: their statistics and their vocabularies.

use alloc::{string::String, vec::Vec};

use super::Layer;
use crate::{
    Result, Tensor,
    config::{Given, Setting, Value},
    nn::{Adaptable, VocabularyLayer, check_finite},
};

impl Layer {
    /// Learns from `data` what the layer needs: a [`Normalization`](crate::nn::Normalization)'s
    /// mean and variance, a [`Discretization`](crate::nn::Discretization)'s boundaries, or a
    /// vocabulary.
    pub fn adapt(&self, data: &Tensor) -> Result<()> {
        self.adapt_batches([Ok(data.clone())])
    }

    /// [`adapt`](Self::adapt) to data that comes a batch at a time.
    pub fn adapt_batches(&self, batches: impl IntoIterator<Item = Result<Tensor>>) -> Result<()> {
        let Some(definition) = self.definition() else {
            bail!(Argument, "a model has nothing to adapt"; "adapt its Normalization layer")
        };
        let checked = |batch: Result<Tensor>| {
            let batch = batch?;
            check_finite(&batch, &"the data").map(|()| batch)
        };
        let adapted = definition.adapt(self, &mut batches.into_iter().map(checked));
        self.revise();
        adapted.map_err(|error| self.blame(error))
    }

    pub(crate) fn with_vocabulary(&self) -> Result<&dyn VocabularyLayer> {
        self.definition()
            .and_then(|it| it.with_vocabulary())
            .ok_or_else(|| {
                error!(
                    Argument,
                    "{self:?} has no vocabulary";
                    "TextVectorization, StringLookup and IntegerLookup have one"
                )
            })
    }

    /// The string of each id of a `TextVectorization` or a `StringLookup`, with the mask and the
    /// unknown token first.
    pub fn get_vocabulary(&self) -> Result<Vec<String>> {
        Vec::from_value(&self.vocabulary(true)?)
    }

    /// The same for an `IntegerLookup`.
    pub fn get_integer_vocabulary(&self) -> Result<Vec<i64>> {
        Vec::from_value(&self.vocabulary(true)?)
    }

    /// Replaces its vocabulary. `idf_weights` are for the output mode `tf_idf`.
    pub fn set_vocabulary(
        &self,
        tokens: impl Given<Adaptable<String>>,
        idf_weights: Option<&[f64]>,
    ) -> Result<()> {
        self.replace_vocabulary(&tokens.into_setting().to_value(), idf_weights)
    }

    /// The same for an `IntegerLookup`.
    pub fn set_integer_vocabulary(
        &self,
        tokens: &[i64],
        idf_weights: Option<&[f64]>,
    ) -> Result<()> {
        self.replace_vocabulary(&tokens.to_vec().to_value(), idf_weights)
    }

    pub(crate) fn vocabulary(&self, with_special_tokens: bool) -> Result<Value> {
        Ok(self.with_vocabulary()?.tokens(with_special_tokens))
    }

    pub(crate) fn replace_vocabulary(
        &self,
        tokens: &Value,
        idf_weights: Option<&[f64]>,
    ) -> Result<()> {
        let result = self.with_vocabulary()?.set_tokens(tokens, idf_weights);
        self.revise();
        result.map_err(|error| self.blame(error))
    }
}
