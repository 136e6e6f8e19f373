//! Looking up whole strings, such as a table's categories.

use alloc::{rc::Rc, string::String};

use super::{
    super::kit::*,
    Adaptable, OutputMode, VocabularyLayer,
    lookup::{Frequency, Lookup, samples_and_width, vocabulary_layer},
    stand_in::encoded,
    token_table::TokenTable,
};

/// Finds the id of a string.
pub(super) struct Index {
    words: Rc<TokenTable>,
    first_word: usize,
    mask: Option<(String, i32)>,
    unknown: Option<i32>,
}

impl Index {
    pub fn of(lookup: &Lookup<String>) -> Result<Self> {
        let words = lookup.vocabulary.derived(|| {
            let mut table = TokenTable::new();
            for word in lookup.words()? {
                table.add(&word);
            }
            Ok(table)
        })?;
        Ok(Self {
            words,
            first_word: lookup.first_word(),
            mask: lookup
                .mask_token
                .clone()
                .map(|token| (token, lookup.mask_id())),
            unknown: (lookup.num_oov_indices > 0).then_some(lookup.oov_start() as i32),
        })
    }

    #[inline]
    pub fn id(&self, token: &str) -> Result<i32> {
        if let Some(word) = self.words.get(token) {
            return Ok((self.first_word + word) as i32);
        }
        let mask = self.mask.as_ref().filter(|(mask, _)| mask == token);
        mask.map(|&(_, id)| id).or(self.unknown).ok_or_else(|| {
            error!(
                Argument,
                "{token:?} is not in the vocabulary";
                "with num_oov_indices: 1, unknown strings get an id of their own"
            )
        })
    }
}

/// Counts the strings in documents, for `adapt`.
pub(super) struct Counter {
    tokens: TokenTable,
    frequencies: Vec<Frequency>,
    documents: u64,
}

impl Counter {
    pub fn new() -> Self {
        Self {
            tokens: TokenTable::new(),
            frequencies: Vec::new(),
            documents: 0,
        }
    }

    pub fn start_document(&mut self) {
        self.documents += 1;
    }

    pub fn count(&mut self, token: &str) {
        let index = self.tokens.add(token);
        if index == self.frequencies.len() {
            self.frequencies.push(Frequency::default());
        }
        self.frequencies[index].count_in(self.documents);
    }

    pub fn teach(self, lookup: &Lookup<String>) -> Result<()> {
        let tokens = self.tokens.into_tokens().into_iter().map(String::from);
        lookup.learn(tokens.zip(self.frequencies).collect(), self.documents)
    }
}

/// The strings of a batch that a layer is adapted to.
pub(super) fn strings_of(batch: &Tensor) -> Result<&[Rc<str>]> {
    batch.as_strings().map_err(|_| {
        error!(Argument, "it adapts to strings, not to {}", batch.dtype(); "IntegerLookup is for numbers")
    })
}

class! {
    /// Turns strings into ids, by a vocabulary that is given or learned by `adapt`.
    pub StringLookup: Layer () {
        /// The most ids that there are, with the special ones. By default there is no limit.
        max_tokens: Option<usize> = None,
        /// 1 gives unknown strings an id, and 0 makes them an error.
        num_oov_indices: usize = 1,
        /// A string that is padding, and has the id 0.
        mask_token: Option<String> = None,
        /// What the vocabulary calls unknown strings.
        oov_token: String = "[UNK]".into(),
        /// The strings, in the order of their ids.
        vocabulary: Adaptable<String> = Adaptable::of(None),
        /// For `"tf_idf"`, a weight for each of those.
        idf_weights: Adaptable<f64> = Adaptable::of(None),
        /// Whether it turns ids back into strings, which it does only outside a model.
        invert: bool = false,
        /// `"int"`, `"one_hot"`, `"multi_hot"`, `"count"` or `"tf_idf"`.
        output_mode: OutputMode = OutputMode::Int,
        /// Whether its vectors have `max_tokens` places, however small the vocabulary is.
        pad_to_max_tokens: bool = false,
    }
    positional: 9, unimplemented: [sparse, encoding, salt]
}

impl StringLookup {
    fn lookup(&self) -> Lookup<'_, String> {
        Lookup {
            max_tokens: self.max_tokens,
            num_oov_indices: self.num_oov_indices,
            mask_token: self.mask_token.clone(),
            oov_token: self.oov_token.clone(),
            vocabulary: &self.vocabulary,
            idf_weights: &self.idf_weights,
            output_mode: self.output_mode,
            pad_to_max_tokens: self.pad_to_max_tokens,
            invert: self.invert,
        }
    }

    fn strings_for(&self, ids: &Tensor) -> Result<Tensor> {
        ensure!(
            ids.check_has_values().is_ok(),
            Argument,
            "with invert it needs ids that have values, so it cannot be part of a model or a step";
            "apply it to what predict gives"
        );
        let lookup = self.lookup();
        let tokens = self.vocabulary.derived(|| {
            lookup.words()?;
            Ok(Vec::from_iter(
                lookup.all().into_iter().map(Rc::<str>::from),
            ))
        })?;
        let unknown = Rc::from(&*self.oov_token);
        let token = |id: i32| {
            usize::try_from(id)
                .ok()
                .and_then(|id| tokens.get(id))
                .unwrap_or(&unknown)
                .clone()
        };
        ids.engine()
            .strings(ids.shape(), ids.to_vec::<i32>()?.into_iter().map(token))
    }
}

vocabulary_layer!(StringLookup {
    fn encode_strings(&self, strings: &Tensor) -> Result<Tensor> {
        let index = Index::of(&self.lookup())?;
        let ids = strings.as_strings()?.iter().map(|token| index.id(token)).try_vec()?;
        strings.engine().tensor(strings.shape(), &ids)
    }
});

impl Definition for StringLookup {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        self.lookup().check()?;
        ensure!(
            self.num_oov_indices <= 1,
            Argument,
            "a num_oov_indices above 1 is not implemented for strings"
        );
        unmasked(|x, call| {
            let this: &Self = call.options();
            if this.invert {
                return this.strings_for(x);
            }
            let ids = encoded(call, || x.engine().zeros(x.sizes(), DType::I32))?;
            this.lookup().output(&ids.reshape_to(x.sizes())?)
        })
    }
}

impl Stock for StringLookup {
    fn adapt(&self, _: &Layer, batches: Batches) -> Result<()> {
        let mut counter = Counter::new();
        for batch in batches {
            let batch = batch?;
            let [_, width] = samples_and_width(&batch);
            for document in strings_of(&batch)?.chunks(width.max(1)) {
                counter.start_document();
                document.iter().for_each(|token| counter.count(token));
            }
        }
        counter.teach(&self.lookup())
    }

    fn with_vocabulary(&self) -> Option<&dyn VocabularyLayer> {
        Some(self)
    }
}
