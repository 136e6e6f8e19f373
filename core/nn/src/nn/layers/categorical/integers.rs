//! Looking up integers, such as ids that are not consecutive. It is a binary search inside the plan.

use alloc::collections::BTreeMap;

use super::{
    super::kit::*,
    Adaptable, OutputMode, VocabularyLayer,
    adaptable::table,
    lookup::{Frequency, Lookup, samples_and_width, vocabulary_layer},
};
use crate::ops::{remainder, searchsorted};

class! {
    /// Turns integers into consecutive ids, by a vocabulary that is given or learned by `adapt`.
    pub IntegerLookup: Layer () {
        /// The most ids that there are, with the special ones. By default there is no limit.
        max_tokens: Option<usize> = None,
        /// The ids that unknown integers share, by their remainder. With 0 they are an error.
        num_oov_indices: usize = 1,
        /// An integer that is padding, and has the id 0.
        mask_token: Option<i64> = None,
        /// What the vocabulary calls unknown integers.
        oov_token: i64 = -1,
        /// The integers, in the order of their ids. They must fit in `int32`.
        vocabulary: Adaptable<i64> = Adaptable::of(None),
        /// For `"tf_idf"`, a weight for each of those.
        idf_weights: Adaptable<f64> = Adaptable::of(None),
        /// Whether it turns ids back into integers.
        invert: bool = false,
        /// `"int"`, `"one_hot"`, `"multi_hot"`, `"count"` or `"tf_idf"`.
        output_mode: OutputMode = OutputMode::Int,
        /// Whether its vectors have `max_tokens` places, however small the vocabulary is.
        pad_to_max_tokens: bool = false,
    }
    positional: 5, unimplemented: [sparse, vocabulary_dtype, oov_method, salt]
}

fn integers(x: &Tensor, name: &str, values: impl Iterator<Item = i64>) -> Result<Variable> {
    let checked = |value: i64| match i32::try_from(value) {
        Ok(value) => Ok(value.into()),
        Err(_) => bail!(
            Argument,
            "the vocabulary has {value}, which does not fit in int32";
            "read such ids as text, and use StringLookup"
        ),
    };
    table(x.engine(), name, DType::I32, values.map(checked).try_vec()?)
}

impl IntegerLookup {
    fn lookup(&self) -> Lookup<'_, i64> {
        Lookup {
            max_tokens: self.max_tokens,
            num_oov_indices: self.num_oov_indices,
            mask_token: self.mask_token,
            oov_token: self.oov_token,
            vocabulary: &self.vocabulary,
            idf_weights: &self.idf_weights,
            output_mode: self.output_mode,
            pad_to_max_tokens: self.pad_to_max_tokens,
            invert: self.invert,
        }
    }

    fn ids_for(&self, x: &Tensor) -> Result<Tensor> {
        let lookup = self.lookup();
        let tables = self.vocabulary.derived(|| {
            let mut ids = BTreeMap::from_iter(
                lookup
                    .words()?
                    .into_iter()
                    .zip(lookup.first_word() as i64..),
            );
            ids.extend(
                self.mask_token
                    .map(|token| (token, lookup.mask_id().into())),
            );
            ensure!(!ids.is_empty(), Argument, "its vocabulary is empty");
            Ok([
                integers(x, "sorted vocabulary", ids.keys().copied())?,
                integers(x, "vocabulary ids", ids.values().copied())?,
            ])
        })?;
        let keys = tables[0].value()?;
        let place = searchsorted(&keys, x, false)?.minimum(keys.size() as i64 - 1)?;
        let is_known = keys.lookup(&place)?.equal(x)?;
        let ids = tables[1].value()?;

        let oov_start = lookup.oov_start() as i64;
        match self.num_oov_indices {
            0 => {
                if x.check_has_values().is_ok() && is_known.check_has_values().is_ok() {
                    refuse_unknown(&x.masked(&is_known.equal(0)?)?)?;
                }
                // In a plan, only a kernel can fail, so an unknown integer is given no valid place.
                ids.lookup(&is_known.select(place, -1)?)
            }
            1 => is_known.select(ids.lookup(&place)?, oov_start),
            count => {
                let count = x.engine().full([], count as f64, DType::I32)?;
                is_known.select(ids.lookup(&place)?, remainder(x, &count)?.add(oov_start)?)
            }
        }
    }

    fn integers_for(&self, ids: &Tensor) -> Result<Tensor> {
        let lookup = self.lookup();
        let tokens = self.vocabulary.derived(|| {
            lookup.words()?;
            integers(ids, "vocabulary", lookup.all().into_iter())
        })?;
        let place = ids.clip(0, tokens.shape()[0] as i64 - 1)?;
        place
            .equal(ids)?
            .select(tokens.value()?.lookup(&place)?, self.oov_token)
    }
}

fn refuse_unknown(unknown: &Tensor) -> Result<()> {
    match unknown.to_vec::<i32>()?.first() {
        Some(first) => bail!(
            Argument,
            "{first} is not in the vocabulary";
            "with num_oov_indices: 1, unknown integers get an id of their own"
        ),
        None => Ok(()),
    }
}

vocabulary_layer!(IntegerLookup {});

impl Definition for IntegerLookup {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        self.lookup().check()?;
        unmasked(|x, call| {
            let this: &Self = call.options();
            ensure!(x.dtype() != DType::String, Argument, "it takes integers"; "StringLookup is for strings");
            let x = x.astype(DType::I32)?;
            // A model can be put together before the layer is adapted.
            if this.vocabulary.get().is_none() && x.engine().is_inferring_types() {
                return this.lookup().output(&x);
            }
            if this.invert {
                this.integers_for(&x)
            } else {
                this.lookup().output(&this.ids_for(&x)?)
            }
        })
    }
}

impl Stock for IntegerLookup {
    fn adapt(&self, _: &Layer, batches: Batches) -> Result<()> {
        let mut found = BTreeMap::<i64, Frequency>::new();
        let mut documents = 0;
        for batch in batches {
            let batch = batch?;
            let [_, width] = samples_and_width(&batch);
            for document in batch.to_f64_vec()?.chunks(width.max(1)) {
                documents += 1;
                for &value in document {
                    ensure!(
                        value == libm::trunc(value),
                        Argument,
                        "it adapts to whole numbers, not to {}",
                        value as f32;
                        "Discretization is for measurements"
                    );
                    found.entry(value as i64).or_default().count_in(documents);
                }
            }
        }
        self.lookup().learn(found.into_iter().collect(), documents)
    }

    fn with_vocabulary(&self) -> Option<&dyn VocabularyLayer> {
        Some(self)
    }
}
