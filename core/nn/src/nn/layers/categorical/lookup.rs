//! What the layers with a vocabulary share. Their ids are, in this order:
//!
//! ```text
//! the mask token (only in the mode "int")  |  the ids for unknown tokens  |  the words
//! ```

use alloc::{collections::BTreeSet, rc::Rc, vec, vec::Vec};
use core::fmt::Debug;

use super::{Adaptable, OutputMode, adaptable::table};
use crate::{
    DType, Result, Tensor,
    config::{Setting, Value},
};

/// A layer that has a vocabulary, whatever the type of its tokens.
pub(crate) trait VocabularyLayer {
    fn tokens(&self, with_special_tokens: bool) -> Value;

    fn set_tokens(&self, tokens: &Value, idf_weights: Option<&[f64]>) -> Result<()>;

    /// The part of its work that needs the host: from a batch of strings to numbers.
    fn encode_strings(&self, _strings: &Tensor) -> Result<Tensor> {
        bail!(Argument, "it takes no strings")
    }
}

/// Implements that for a class whose `lookup` method gives its [`Lookup`].
macro_rules! vocabulary_layer {
    ($type:ident { $($more:tt)* }) => {
        impl super::VocabularyLayer for $type {
            fn tokens(&self, with_special_tokens: bool) -> crate::config::Value {
                self.lookup().tokens(with_special_tokens)
            }

            fn set_tokens(&self, tokens: &crate::config::Value, idf_weights: Option<&[f64]>) -> Result<()> {
                self.lookup().replace(tokens, idf_weights)
            }

            $($more)*
        }
    };
}
pub(super) use vocabulary_layer;

/// How often a token occurs in the data that a layer is adapted to.
#[derive(Clone, Copy, Default)]
pub(super) struct Frequency {
    count: u64,
    documents: u64,
    last_document: u64,
}

impl Frequency {
    /// Counts one occurrence in `document`, which counts from 1.
    pub fn count_in(&mut self, document: u64) {
        self.count += 1;
        self.documents += u64::from(self.last_document != document);
        self.last_document = document;
    }
}

/// The options of such a layer.
pub(super) struct Lookup<'a, T> {
    pub max_tokens: Option<usize>,
    pub num_oov_indices: usize,
    pub mask_token: Option<T>,
    pub oov_token: T,
    pub vocabulary: &'a Adaptable<T>,
    pub idf_weights: &'a Adaptable<f64>,
    pub output_mode: OutputMode,
    pub pad_to_max_tokens: bool,
    pub invert: bool,
}

impl<T: Clone + Debug + Ord + Setting> Lookup<'_, T> {
    /// The first id for unknown tokens.
    pub fn oov_start(&self) -> usize {
        usize::from(self.mask_token.is_some() && self.output_mode == OutputMode::Int)
    }

    /// The id of the mask token. A negative one has no place in a vector.
    pub fn mask_id(&self) -> i32 {
        if self.output_mode == OutputMode::Int {
            0
        } else {
            -1
        }
    }

    pub fn first_word(&self) -> usize {
        self.oov_start().saturating_add(self.num_oov_indices)
    }

    fn special_tokens(&self) -> Vec<T> {
        let mask = self.mask_token.iter().take(self.oov_start()).cloned();
        mask.chain(vec![
            self.oov_token.clone();
            self.num_oov_indices.min(MOST_OOV_INDICES)
        ])
        .collect()
    }

    /// `tokens` without the special ones that it may start with.
    fn words_of<'b>(&self, tokens: &'b [T]) -> &'b [T] {
        tokens
            .strip_prefix(&self.special_tokens()[..])
            .unwrap_or(tokens)
    }

    /// The token of each id.
    pub fn all(&self) -> Vec<T> {
        let given = self.vocabulary.get().unwrap_or_default();
        [&self.special_tokens(), self.words_of(&given)].concat()
    }

    pub fn tokens(&self, with_special_tokens: bool) -> Value {
        let skipped = if with_special_tokens {
            0
        } else {
            self.special_tokens().len()
        };
        Value::List(self.all()[skipped..].iter().map(T::to_value).collect())
    }

    fn given(&self) -> Result<Rc<[T]>> {
        self.vocabulary.get().ok_or_else(|| {
            error!(Argument, "it has no vocabulary yet"; "call adapt first, or give it a vocabulary")
        })
    }

    /// The tokens that have ids of their own.
    pub fn words(&self) -> Result<Vec<T>> {
        Ok(self.words_of(&self.given()?).to_vec())
    }

    /// The length of the vectors that it gives.
    pub fn depth(&self) -> Result<usize> {
        match self.max_tokens {
            Some(most) if self.pad_to_max_tokens => Ok(most),
            _ => Ok(self.first_word() + self.words_of(&self.given()?).len()),
        }
    }

    /// Checks the options against each other, and any vocabulary against them.
    pub fn check(&self) -> Result<()> {
        let mode = self.output_mode;
        ensure!(
            self.num_oov_indices <= MOST_OOV_INDICES
                && self.max_tokens.is_none_or(|most| most > self.first_word()),
            Argument,
            "num_oov_indices may be at most {MOST_OOV_INDICES}, and max_tokens must leave room for a word \
             beside the {} special token(s)",
            self.first_word()
        );
        ensure!(
            !self.pad_to_max_tokens || self.max_tokens.is_some(),
            Argument,
            "pad_to_max_tokens needs max_tokens"
        );
        ensure!(
            !self.invert || mode == OutputMode::Int,
            Argument,
            "invert needs the output_mode \"int\""
        );
        let tokens = self.vocabulary.get();
        let needed_weights = tokens
            .as_ref()
            .filter(|_| mode == OutputMode::TfIdf)
            .map(|tokens| tokens.len());
        ensure!(
            self.idf_weights.get().map(|weights| weights.len()) == needed_weights,
            Argument,
            "idf_weights go with the output_mode \"tf_idf\", which needs one for each token of a given vocabulary"
        );

        let tokens = tokens.unwrap_or_default();
        let words = self.words_of(&tokens);
        let mut seen = BTreeSet::from_iter(&self.mask_token);
        if let Some(repeated) = words.iter().find(|&word| !seen.insert(word)) {
            bail!(
                Argument,
                "the vocabulary has {repeated:?} twice, or beside the same mask token";
                "it may start with the special tokens {:?}, or leave them all out",
                self.special_tokens()
            );
        }
        let size = self.first_word() + words.len();
        ensure!(
            self.max_tokens.is_none_or(|most| size <= most),
            Argument,
            "the vocabulary has {size} tokens with the special ones, which is more than max_tokens"
        );
        Ok(())
    }

    /// Takes another vocabulary. If it is refused, the old one stays.
    pub fn replace(&self, tokens: &Value, idf_weights: Option<&[f64]>) -> Result<()> {
        let vocabulary = Adaptable::from_value(tokens)?;
        let idf_weights = Adaptable::of(idf_weights.map(Rc::from));
        Lookup {
            vocabulary: &vocabulary,
            idf_weights: &idf_weights,
            mask_token: self.mask_token.clone(),
            oov_token: self.oov_token.clone(),
            ..*self
        }
        .check()?;
        self.vocabulary.set(vocabulary.get());
        self.idf_weights.set(idf_weights.get());
        Ok(())
    }

    /// Keeps the commonest of the tokens that were found in so many `documents`. As in Keras, equally
    /// common ones are in falling order.
    pub fn learn(&self, mut found: Vec<(T, Frequency)>, documents: u64) -> Result<()> {
        self.check()?;
        found.retain(|(token, _)| {
            *token != self.oov_token && Some(token) != self.mask_token.as_ref()
        });
        ensure!(
            !found.is_empty(),
            Argument,
            "the data has no tokens to adapt to"
        );
        found.sort_unstable_by(|(a, of_a), (b, of_b)| (of_b.count, b).cmp(&(of_a.count, a)));
        found.truncate(
            self.max_tokens
                .map_or(usize::MAX, |most| most - self.first_word()),
        );

        if self.output_mode == OutputMode::TfIdf {
            let weight = |(_, it): &(T, Frequency)| {
                libm::log1p(documents as f64 / (1 + it.documents) as f64)
            };
            let weights = Vec::from_iter(found.iter().map(weight));
            self.idf_weights
                .set(Some(self.with_unknown_weights(&weights).into()));
        }
        let words = found.into_iter().map(|(token, _)| token);
        self.vocabulary.set(Some(
            self.special_tokens().into_iter().chain(words).collect(),
        ));
        Ok(())
    }

    /// An unknown token has the words' mean weight.
    fn with_unknown_weights(&self, of_words: &[f64]) -> Vec<f64> {
        let mean = of_words.iter().sum::<f64>() / of_words.len() as f64;
        [&vec![mean; self.first_word()], of_words].concat()
    }

    /// The inverse document frequency of each place in a vector.
    pub fn all_idf_weights(&self) -> Result<Vec<f64>> {
        let tokens = self.given()?;
        let given = self.idf_weights.get().unwrap_or_default();
        let has_special = self.words_of(&tokens).len() < tokens.len();
        let mut weights = if has_special {
            given.to_vec()
        } else {
            self.with_unknown_weights(&given)
        };
        weights.resize(self.depth()?, 0.0);
        Ok(weights)
    }

    /// The layer's output for these ids.
    pub fn output(&self, ids: &Tensor) -> Result<Tensor> {
        if self.output_mode == OutputMode::Int {
            return Ok(ids.clone());
        }
        let encoded = self.output_mode.encode(ids, self.depth()?)?;
        if self.output_mode != OutputMode::TfIdf {
            return Ok(encoded);
        }
        let weights = self.idf_weights.derived(|| {
            table(
                ids.engine(),
                "idf weights",
                DType::F32,
                self.all_idf_weights()?,
            )
        })?;
        encoded * weights.value()?
    }
}

const MOST_OOV_INDICES: usize = 1 << 16;

/// The samples of a batch, each of which is a document. A vector is one sample.
pub(super) fn samples_and_width(batch: &Tensor) -> [usize; 2] {
    let samples = if batch.rank() > 1 {
        batch.shape()[0]
    } else {
        1
    };
    [samples, batch.size() / samples.max(1)]
}
