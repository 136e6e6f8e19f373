//! Turning texts into the ids of their words.

use alloc::{rc::Rc, string::String};
use core::fmt;

use super::{
    super::kit::*,
    Adaptable, OutputMode, VocabularyLayer,
    lookup::{Lookup, vocabulary_layer},
    stand_in::encoded,
    strings::{Counter, Index, strings_of},
};
use crate::{
    config::{Closure, Setting, Value, choose},
    program,
};

type TextFunction<T> = Rc<dyn Fn(&str) -> Result<T>>;

/// Declares a step of [`TextVectorization`] that is one of a few names, nothing, or a function.
macro_rules! text_step {
    (
        #[doc = $doc:literal]
        $type:ident $option:literal -> $result:ty {
            $(#[doc = $variant_doc:literal] $variant:ident $name:literal,)+
        }
    ) => {
        #[doc = $doc]
        #[derive(Clone)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = $variant_doc] $variant,)+
            /// The text stays as it is.
            None,
            /// Your own function of one text. A model that has one cannot be saved.
            Custom(TextFunction<$result>),
        }

        impl Setting for $type {
            fn from_value(value: &Value) -> Result<Self> {
                if let Some(closure) = value.downcast::<Closure>().cloned() {
                    return Ok(Self::Custom(Rc::new(move |text| {
                        let result = closure.call("|text|", vec![Value::Text(text.into())])?;
                        Setting::from_value(&result).map_err(|error| error.within($option))
                    })));
                }
                match value {
                    Value::None => Ok(Self::None),
                    _ => choose($option, value, &[$(($name, Self::$variant)),+]),
                }
            }

            fn to_value(&self) -> Value {
                match self {
                    $(Self::$variant => Value::Text($name.into()),)+
                    Self::None => Value::None,
                    Self::Custom(_) => Value::object("a function", ()),
                }
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}", self.to_value())
            }
        }
    };
}

text_step! {
    /// How a text is cleaned. As in Keras, only ASCII's letters and punctuation are changed.
    Standardize "standardize" -> String {
        /// Both of the others.
        LowerAndStripPunctuation "lower_and_strip_punctuation",
        /// Capitals become small letters.
        Lower "lower",
        /// Punctuation is removed.
        StripPunctuation "strip_punctuation",
    }
}

text_step! {
    /// How a text is cut into tokens.
    Split "split" -> Vec<String> {
        /// At each run of ASCII's white space.
        Whitespace "whitespace",
        /// Into its characters.
        Character "character",
    }
}

/// The lengths of the runs of tokens that [`TextVectorization`] looks up. With none, it looks up
/// single tokens.
#[derive(Clone, Debug)]
pub struct Ngrams(pub Vec<usize>);

impl Setting for Ngrams {
    fn from_value(value: &Value) -> Result<Self> {
        match value {
            Value::None => Ok(Self(Vec::new())),
            &Value::Int(longest @ 1..=LONGEST_NGRAM) => Ok(Self((1..=longest as usize).collect())),
            _ => Vec::from_value(value)
                .map(Self)
                .map_err(|_| value.unexpected("a length from 1 to 32, or an array")),
        }
    }

    fn to_value(&self) -> Value {
        if self.0.is_empty() {
            Value::None
        } else {
            self.0.to_value()
        }
    }
}

const LONGEST_NGRAM: i64 = 32;

class! {
    /// Cleans texts, cuts them into tokens and looks those up, in a vocabulary that is given or
    /// learned by `adapt`. The id 0 is padding, and 1 stands for any unknown token.
    pub TextVectorization: Layer () {
        /// The most ids that there are, with the special ones. By default there is no limit.
        max_tokens: Option<usize> = None,
        /// That, `"lower"`, `"strip_punctuation"`, `()`, or `|text| ..`, which cannot be saved.
        standardize: Standardize = Standardize::LowerAndStripPunctuation,
        /// That, `"character"`, `()`, or `|text| ..` that gives an array, which cannot be saved.
        split: Split = Split::Whitespace,
        /// Looks up runs of up to this many tokens, or of each length in an array.
        ngrams: Ngrams = Ngrams(Vec::new()) => POSITIVE,
        /// `"int"`, `"multi_hot"`, `"count"` or `"tf_idf"`.
        output_mode: OutputMode = OutputMode::Int,
        /// For `"int"`, the length that each row is cut or padded to. By default, the batch's longest.
        output_sequence_length: Option<usize> = None => POSITIVE,
        /// Whether its vectors have `max_tokens` places, however small the vocabulary is.
        pad_to_max_tokens: bool = false,
        /// The tokens, in the order of their ids.
        vocabulary: Adaptable<String> = Adaptable::of(None),
        /// For `"tf_idf"`, a weight for each of those.
        idf_weights: Adaptable<f64> = Adaptable::of(None),
    }
    positional: 9, unimplemented: [sparse, ragged, encoding]
}

// The next two keep a count where they would branch, since no processor can predict where words end.

fn without_punctuation(text: &str) -> String {
    let mut bytes = vec![0; text.len()];
    let mut kept = 0;
    for byte in text.bytes() {
        bytes[kept] = byte;
        kept += usize::from(!byte.is_ascii_punctuation());
    }
    bytes.truncate(kept);
    String::from_utf8(bytes).expect("only whole characters were removed")
}

/// The runs between ASCII's white space.
fn words(text: &str) -> Vec<&str> {
    let mut edges = vec![0; text.len() + 1];
    let mut count = 0;
    let mut was_space = true;
    for (at, byte) in text.bytes().chain([b' ']).enumerate() {
        let is_space = matches!(byte, b' ' | b'\t'..=b'\r');
        edges[count] = at;
        count += usize::from(is_space != was_space);
        was_space = is_space;
    }
    let (spans, _) = edges[..count].as_chunks();
    spans
        .iter()
        .map(|&[start, end]| &text[start..end])
        .collect()
}

impl TextVectorization {
    fn lookup(&self) -> Lookup<'_, String> {
        Lookup {
            max_tokens: self.max_tokens,
            num_oov_indices: 1,
            mask_token: Some(String::new()),
            oov_token: "[UNK]".into(),
            vocabulary: &self.vocabulary,
            idf_weights: &self.idf_weights,
            output_mode: self.output_mode,
            pad_to_max_tokens: self.pad_to_max_tokens,
            invert: false,
        }
    }

    fn standardized(&self, text: &str) -> Result<String> {
        let mut clean = match &self.standardize {
            Standardize::Custom(function) => return function(text),
            Standardize::None | Standardize::Lower => text.into(),
            _ => without_punctuation(text),
        };
        if matches!(
            self.standardize,
            Standardize::Lower | Standardize::LowerAndStripPunctuation
        ) {
            clean.make_ascii_lowercase();
        }
        Ok(clean)
    }

    /// Shows each token of a sample to `visit`. A sample is one text, unless it is already split.
    fn for_each_token(
        &self,
        sample: &[Rc<str>],
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let mut texts = sample
            .iter()
            .map(|text| self.standardized(text))
            .try_vec()?;
        if let Split::Custom(function) = &self.split {
            texts = function(&texts[0])?;
        }

        let tokens: Vec<&str> = match self.split {
            Split::Whitespace => words(&texts[0]),
            Split::Character => texts[0].split_inclusive(|_| true).collect(),
            Split::None | Split::Custom(_) => texts.iter().map(String::as_str).collect(),
        };
        if self.ngrams.0.is_empty() {
            return tokens.into_iter().try_for_each(visit);
        }
        let mut joined = String::new();
        for &length in &self.ngrams.0 {
            for run in tokens.windows(length) {
                if let [token] = run {
                    visit(token)?;
                    continue;
                }
                joined.clear();
                for token in run {
                    joined.push(' ');
                    joined.push_str(token);
                }
                visit(&joined[1..])?;
            }
        }
        Ok(())
    }

    /// The strings that each sample of a batch has.
    fn sample_width(&self, shape: Shape) -> Result<usize> {
        match *shape {
            [] | [_] | [_, 1] => Ok(1),
            [_, width] if width > 0 && matches!(self.split, Split::None) => Ok(width),
            _ => bail!(
                Shape,
                "it takes one text for each sample, in the shape [batch] or [batch, 1], not {shape}"
            ),
        }
    }

    fn sequences(&self, samples: &[Vec<i32>], like: &Tensor) -> Result<Tensor> {
        // A batch of empty texts still needs a step for the layers that follow.
        let longest = samples.iter().map(Vec::len).max().unwrap_or(0).max(1);
        let length = self.output_sequence_length.unwrap_or(longest);
        let padded = |ids: &Vec<i32>| {
            ids.clone()
                .into_iter()
                .chain(core::iter::repeat(0))
                .take(length)
        };
        let mut ids = samples.iter().flat_map(padded);
        like.engine()
            .tensor_from_fn([samples.len(), length], DType::I32, |_| {
                ids.next().unwrap_or(0).into()
            })
    }

    fn vectors(&self, samples: &[Vec<i32>], like: &Tensor) -> Result<Tensor> {
        let lookup = self.lookup();
        let depth = lookup.depth()?;
        let weights = match self.output_mode {
            OutputMode::TfIdf => Some(self.idf_weights.derived(|| lookup.all_idf_weights())?),
            _ => None,
        };
        let mut rows = samples.iter();
        let mut counts = vec![0u32; depth];
        let mut row = vec![[0; 4]; depth];
        let mut taken = size_of_val(&row[..]);
        like.engine()
            .tensor_from_chunks([samples.len(), depth], DType::F32, |mut chunk| {
                while !chunk.is_empty() {
                    if taken == size_of_val(&row[..]) {
                        let ids = rows.next().into_iter().flatten();
                        let places = ids.filter_map(|&id| usize::try_from(id).ok());
                        places.clone().for_each(|place| counts[place] += 1);
                        row.fill([0; 4]);
                        for place in places.clone() {
                            let value = match &weights {
                                Some(weights) => f64::from(counts[place]) * weights[place],
                                None if self.output_mode == OutputMode::MultiHot => 1.0,
                                None => counts[place].into(),
                            };
                            row[place] = (value as f32).to_le_bytes();
                        }
                        places.for_each(|place| counts[place] = 0);
                        taken = 0;
                    }
                    let rest = &row.as_flattened()[taken..];
                    let (now, later) = chunk.split_at_mut(rest.len().min(chunk.len()));
                    now.copy_from_slice(&rest[..now.len()]);
                    taken += now.len();
                    chunk = later;
                }
                Ok(())
            })
    }

    /// A tensor of the type that it gives for `x`.
    fn blank(&self, x: &Tensor) -> Result<Tensor> {
        let samples = x.sizes().iter().next().unwrap_or(1.into());
        let (width, dtype) = match (self.output_mode, self.output_sequence_length) {
            (OutputMode::Int, Some(length)) => (length.into(), DType::I32),
            (OutputMode::Int, None) => (program::size_of_result(), DType::I32),
            _ => (self.lookup().depth()?.into(), DType::F32),
        };
        x.engine().zeros(Sizes::new([samples, width])?, dtype)
    }
}

vocabulary_layer!(TextVectorization {
    fn encode_strings(&self, strings: &Tensor) -> Result<Tensor> {
        let index = Index::of(&self.lookup())?;
        let mut samples = Vec::new();
        for sample in strings.as_strings()?.chunks(self.sample_width(strings.shape())?) {
            let mut ids = Vec::new();
            self.for_each_token(sample, |token| index.id(token).map(|id| ids.push(id)))?;
            samples.push(ids);
        }
        match self.output_mode {
            OutputMode::Int => self.sequences(&samples, strings),
            _ => self.vectors(&samples, strings),
        }
    }
});

impl Definition for TextVectorization {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        self.lookup().check()?;
        ensure!(
            self.output_mode != OutputMode::OneHot,
            Argument,
            "its output_mode \"one_hot\" is not implemented"
        );
        ensure!(
            self.output_mode == OutputMode::Int || self.output_sequence_length.is_none(),
            Argument,
            "output_sequence_length is only for the output_mode \"int\""
        );
        unmasked(|x, call| {
            let this: &Self = call.options();
            let numbers = encoded(call, || this.blank(x))?;
            this.sample_width(x.shape())?;
            if x.rank() == 0 {
                numbers.squeeze_axis(0)
            } else {
                Ok(numbers)
            }
        })
    }
}

impl Stock for TextVectorization {
    fn adapt(&self, _: &Layer, batches: Batches) -> Result<()> {
        let mut counter = Counter::new();
        for batch in batches {
            let batch = batch?;
            for sample in strings_of(&batch)?.chunks(self.sample_width(batch.shape())?) {
                batch.engine().check_interrupt()?;
                counter.start_document();
                self.for_each_token(sample, |token| {
                    counter.count(token);
                    Ok(())
                })?;
            }
        }
        counter.teach(&self.lookup())
    }

    fn with_vocabulary(&self) -> Option<&dyn VocabularyLayer> {
        Some(self)
    }

    fn check_can_be_stored(&self) -> Result<()> {
        ensure!(
            !matches!(self.standardize, Standardize::Custom(_)) && !matches!(self.split, Split::Custom(_)),
            Argument,
            "a TextVectorization with a standardize or a split of your own cannot be saved, since a \
             file holds no code";
            "clean the texts before they reach the model, as in a dataset's map"
        );
        Ok(())
    }
}
