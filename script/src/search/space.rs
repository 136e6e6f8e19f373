//! The values that a search may give each parameter, and their places in the samplers' unit cube.

use std::collections::HashMap;
use std::ops::Deref;

use serde_json::{Value as Json, json};

use super::tpe::Axis;

#[derive(Clone, PartialEq)]
pub(crate) enum Range {
    Choice(Choices),
    Uniform([f64; 2]),
    LogUniform([f64; 2]),
    /// Both ends are included.
    Int([i32; 2]),
}

/// The values of a choice, in order.
#[derive(Clone, PartialEq)]
pub(crate) struct Choices {
    values: Vec<Json>,
    /// The first index of each.
    indices: HashMap<Json, usize>,
}

impl Choices {
    pub fn new(values: Vec<Json>) -> Self {
        let mut indices = HashMap::new();
        for (index, value) in values.iter().enumerate() {
            indices.entry(value.clone()).or_insert(index);
        }
        Self { values, indices }
    }

    pub fn index_of(&self, value: &Json) -> Option<usize> {
        self.indices.get(value).copied()
    }
}

impl Deref for Choices {
    type Target = [Json];

    fn deref(&self) -> &[Json] {
        &self.values
    }
}

/// Each parameter's name and range, in alphabetical order.
pub(crate) type Space = Vec<(String, Range)>;

impl Range {
    /// The range, or why nothing can be drawn from it.
    pub fn checked(self) -> Result<Self, String> {
        let why = match &self {
            Self::Choice(values) if values.is_empty() => "there is nothing to choose from".into(),
            Self::Choice(values) => {
                let repeated = values
                    .iter()
                    .enumerate()
                    .find(|&(index, value)| values.index_of(value) != Some(index));
                let Some((_, twice)) = repeated else {
                    return Ok(self);
                };
                format!("{twice} is listed twice")
            }
            Self::Uniform([low, high]) | Self::LogUniform([low, high])
                if !(high - low).is_finite() =>
            {
                format!("the ends must be finite, not {low} and {high}")
            }
            Self::Uniform([low, high]) | Self::LogUniform([low, high]) if low >= high => {
                format!("the low end must be below the high one, but they are {low} and {high}")
            }
            Self::LogUniform([low, _]) if *low <= 0.0 => {
                format!("the low end must be above 0, not {low}")
            }
            Self::Int([low, high]) if low > high => {
                format!("the low end, {low}, is above the high one, {high}")
            }
            _ => return Ok(self),
        };
        Err(why)
    }

    /// How many values it has, unless it is continuous.
    pub(super) fn count(&self) -> Option<u64> {
        match self {
            Self::Choice(values) => Some(values.len() as u64),
            Self::Int([low, high]) => Some(u64::from(high.abs_diff(*low)) + 1),
            Self::Uniform(_) | Self::LogUniform(_) => None,
        }
    }

    pub(super) fn axis(&self) -> Axis {
        match (self, self.count()) {
            (Self::Choice(_), Some(count)) => Axis::Categories(count),
            (_, count) => count.map_or(Axis::Continuous, Axis::Steps),
        }
    }

    /// The value at `x`, which is from 0 to 1.
    pub(super) fn value_at(&self, x: f64) -> Json {
        let index = self
            .count()
            .map_or(0, |count| ((x * count as f64) as u64).min(count - 1));
        match *self {
            Self::Choice(ref values) => values[index as usize].clone(),
            Self::Int([low, _]) => json!(i64::from(low) + index as i64),
            Self::Uniform([low, high]) => json!((low + x * (high - low)).clamp(low, high)),
            Self::LogUniform([low, high]) => {
                json!(
                    (low.ln() + x * (high.ln() - low.ln()))
                        .exp()
                        .clamp(low, high)
                )
            }
        }
    }

    /// Where `value` is, from 0 to 1, if it is in the range.
    pub(super) fn place_of(&self, value: &Json) -> Option<f64> {
        let middle = |index: f64| Some((index + 0.5) / self.count()? as f64);
        let between = |x: f64, [low, high]: [f64; 2]| {
            Some(if x == low {
                0.0
            } else {
                (x - low) / (high - low)
            })
        };
        let x = match self {
            Self::Choice(values) => middle(values.index_of(value)? as f64),
            Self::Int([low, _]) => middle(value.as_i64()? as f64 - f64::from(*low)),
            Self::Uniform(ends) => between(value.as_f64()?, *ends),
            Self::LogUniform(ends) => between(value.as_f64()?.ln(), ends.map(f64::ln)),
        };
        x.filter(|x| (0.0..=1.0).contains(x))
    }

    fn call(&self) -> (&'static str, Json) {
        match self {
            Self::Choice(values) => ("choice", json!(**values)),
            Self::Uniform(ends) => ("uniform", json!(ends)),
            Self::LogUniform(ends) => ("log_uniform", json!(ends)),
            Self::Int(ends) => ("int_range", json!(ends)),
        }
    }

    pub(super) fn to_json(&self) -> Json {
        let (name, arguments) = self.call();
        json!({ name: arguments })
    }

    pub(super) fn from_json(json: &Json) -> Option<Self> {
        let (name, arguments) = json.as_object()?.iter().next()?;
        let ends = || serde_json::from_value(arguments.clone()).ok();
        let range = match name.as_str() {
            "choice" => Self::Choice(Choices::new(arguments.as_array()?.clone())),
            "uniform" => Self::Uniform(ends()?),
            "log_uniform" => Self::LogUniform(ends()?),
            "int_range" => Self::Int(serde_json::from_value(arguments.clone()).ok()?),
            _ => return None,
        };
        range.checked().ok()
    }
}

/// As a script writes it.
impl std::fmt::Display for Range {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.call() {
            (name @ "choice", values) => write!(f, "{name}({values})"),
            (name, ends) => write!(f, "{name}({}, {})", ends[0], ends[1]),
        }
    }
}
