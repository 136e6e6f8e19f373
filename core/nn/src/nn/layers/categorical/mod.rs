//! Layers that turn text, categories and measurements into ids, or into vectors with a place for
//! each id.

mod adaptable;
mod discretization;
mod integers;
mod lookup;
mod stand_in;
mod strings;
mod text;
mod token_table;

pub use adaptable::Adaptable;
pub use discretization::Discretization;
pub use integers::IntegerLookup;
pub(crate) use lookup::VocabularyLayer;
pub(crate) use stand_in::StandIn;
pub use strings::StringLookup;
pub use text::{Ngrams, Split, Standardize, TextVectorization};

use super::kit::*;
use crate::ops::{bincount, multi_hot};

choices! {
    /// What a layer makes of its ids.
    OutputMode "output_mode" {
        /// The ids themselves, as `int32`.
        Int "int",
        /// For each id, a vector with a one in its place.
        OneHot "one_hot",
        /// For each sample, a vector with a one in the place of each of its ids.
        MultiHot "multi_hot",
        /// The same with how often each occurs.
        Count "count",
        /// The same with that count times the id's inverse document frequency.
        TfIdf "tf_idf",
    }
}

impl OutputMode {
    /// What becomes of `ids`, which are below `depth`. A negative one is left out. For `TfIdf`, this
    /// gives the counts.
    fn encode(self, ids: &Tensor, depth: usize) -> Result<Tensor> {
        match self {
            Self::Int => Ok(ids.clone()),
            Self::OneHot => {
                let ids = match *ids.shape() {
                    [] => ids.flatten()?,
                    [_, .., 1] => ids.squeeze_axis(-1)?,
                    _ => ids.clone(),
                };
                ids.expand_dims(-1)?
                    .equal(ids.engine().count_to(depth)?)?
                    .astype(DType::F32)
            }
            _ if ids.rank() > 2 => bail!(
                Shape,
                "to count a sample's ids it needs the shape [batch, ids], not {}",
                ids.sizes()
            ),
            _ if ids.rank() == 0 => self.encode(&ids.flatten()?, depth),
            Self::MultiHot => multi_hot(ids, depth),
            Self::Count | Self::TfIdf => bincount(ids, None, depth),
        }
    }
}

class! {
    /// Turns ids into vectors with a place for each id.
    pub CategoryEncoding: Layer (
        /// The number of ids: one more than the largest.
        num_tokens: usize => POSITIVE,
    ) {
        /// `"one_hot"`, `"multi_hot"` or `"count"`.
        output_mode: OutputMode = OutputMode::MultiHot,
    }
    positional: 2, unimplemented: [sparse]
}

impl Definition for CategoryEncoding {
    fn build(&self, _: &mut Builder) -> Result<Forward> {
        let Self {
            num_tokens,
            output_mode,
        } = *self;
        ensure!(
            !matches!(output_mode, OutputMode::Int | OutputMode::TfIdf),
            Argument,
            "its output_mode must be \"one_hot\", \"multi_hot\" or \"count\""
        );
        unmasked(move |ids, _| {
            // Taking from the ids' own numbers checks their range.
            output_mode.encode(&ids.engine().count_to(num_tokens)?.lookup(ids)?, num_tokens)
        })
    }
}

impl Stock for CategoryEncoding {}
