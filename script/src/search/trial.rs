//! A trial, running or finished. As JSON, a finished one is kept in a journal and sent between
//! ranks.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::space::Space;

/// A trial has a curve for each fit that `MedianStopping` watched: the best value up to each epoch.
pub(crate) type Curves = Vec<Vec<f64>>;

/// The trial that a run is in the middle of.
#[derive(Default)]
pub(crate) struct Running {
    pub number: u32,
    /// Its number and a digest of its seed and parameters, which no other search's trial shares.
    pub name: String,
    /// Its own folders with its fits' backups.
    pub backup_folders: BTreeSet<PathBuf>,
    pub(super) medians: Curves,
    pub(super) curves: Curves,
    pub(super) is_pruned: bool,
}

#[derive(Clone)]
pub(crate) struct Trial {
    pub number: u32,
    pub seed: u32,
    /// In the order of the space.
    pub params: Vec<Json>,
    /// A score is finite.
    pub outcome: Result<f64, Box<Failure>>,
    pub is_pruned: bool,
    pub curves: Curves,
    pub seconds: f64,
}

#[derive(Clone)]
pub(crate) struct Failure {
    /// As a caught error has it, or `script` for one that is not the engine's.
    pub kind: String,
    pub message: String,
    pub place: Option<(String, usize)>,
}

impl Failure {
    pub fn headline(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}

/// A number that can be sorted, or kept in a heap.
#[derive(Clone, Copy)]
pub(super) struct Ordered(pub f64);

impl Ord for Ordered {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Ordered {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ordered {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ordered {}

/// Puts the lowest score first and the failures last. Equals keep the order of their numbers.
pub(super) type Rank = (Ordered, u32);

impl Trial {
    pub fn score(&self) -> Option<f64> {
        self.outcome.as_ref().ok().copied()
    }

    pub(super) fn rank(&self) -> Rank {
        (Ordered(self.score().unwrap_or(f64::INFINITY)), self.number)
    }

    /// The epochs that `MedianStopping` saw, if it saw any.
    pub fn epochs(&self) -> Option<usize> {
        self.curves
            .iter()
            .map(Vec::len)
            .reduce(|sum, epochs| sum + epochs)
    }

    pub fn state(&self) -> &'static str {
        match (&self.outcome, self.is_pruned) {
            (Err(_), _) => "failed",
            (_, true) => "pruned",
            _ => "complete",
        }
    }

    pub(super) fn to_json(&self, space: &Space) -> Json {
        let params = space
            .iter()
            .zip(&self.params)
            .map(|((name, _), value)| (name.clone(), value.clone()));
        let error = self.outcome.as_ref().err().map(|failure| {
            json!({ "kind": failure.kind, "message": failure.message, "place": failure.place })
        });
        json!({
            "trial": self.number,
            "seed": self.seed,
            "params": Json::Object(params.collect()),
            "score": self.score(),
            "error": error,
            "pruned": self.is_pruned,
            "curves": self.curves,
            "seconds": self.seconds,
        })
    }

    /// Fails with the name of the first field that is missing or wrong.
    pub(super) fn from_json(json: &Json, space: &Space) -> Result<Self, &'static str> {
        macro_rules! field {
            ($json:expr, $name:literal) => {
                serde_json::from_value($json[$name].clone()).map_err(|_| $name)?
            };
        }
        let param = |(name, range): &(String, super::Range)| {
            json["params"]
                .get(name)
                .filter(|value| range.place_of(value).is_some())
                .cloned()
        };
        Ok(Self {
            number: field!(json, "trial"),
            seed: field!(json, "seed"),
            params: space
                .iter()
                .map(param)
                .collect::<Option<_>>()
                .ok_or("params")?,
            outcome: match &json["error"] {
                Json::Null => Ok(field!(json, "score")),
                error => Err(Box::new(Failure {
                    kind: field!(error, "kind"),
                    message: field!(error, "message"),
                    place: field!(error, "place"),
                })),
            },
            is_pruned: field!(json, "pruned"),
            curves: curves_from_json(&json["curves"]).ok_or("curves")?,
            seconds: field!(json, "seconds"),
        })
    }
}

/// JSON has `null` for a number that is not finite.
pub(super) fn curves_from_json(json: &Json) -> Option<Curves> {
    let curves: Vec<Vec<Option<f64>>> = serde_json::from_value(json.clone()).ok()?;
    Some(
        curves
            .into_iter()
            .map(|curve| {
                curve
                    .iter()
                    .map(|value| value.unwrap_or(f64::NAN))
                    .collect()
            })
            .collect(),
    )
}
