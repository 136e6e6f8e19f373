//! The ranges that numeric options can be restricted to.

use super::Value;
use crate::Result;

/// What every number in an option must satisfy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    /// Completes "must be ..." in an error.
    description: &'static str,
    accepts: fn(f64) -> bool,
}

pub(crate) const POSITIVE: Rule = Rule {
    description: "above 0",
    accepts: |x| x > 0.0 && x.is_finite(),
};
pub(crate) const AT_LEAST_ZERO: Rule = Rule {
    description: "at least 0",
    accepts: |x| x >= 0.0 && x.is_finite(),
};
pub(crate) const BELOW_ONE: Rule = Rule {
    description: "at least 0 and below 1",
    accepts: |x| (0.0..1.0).contains(&x),
};
pub(crate) const UP_TO_ONE: Rule = Rule {
    description: "from 0 to 1",
    accepts: |x| (0.0..=1.0).contains(&x),
};

impl Rule {
    pub fn check(&self, owner: &str, option: &str, value: &Value) -> Result<()> {
        ensure!(
            self.holds(value),
            Argument,
            "{owner}'s {option} must be {}, not {value}",
            self.description
        );
        Ok(())
    }

    fn holds(&self, value: &Value) -> bool {
        match value {
            Value::Int(n) => (self.accepts)(*n as f64),
            Value::Float(x) => (self.accepts)(*x),
            Value::List(items) => items.iter().all(|item| self.holds(item)),
            _ => true,
        }
    }
}
