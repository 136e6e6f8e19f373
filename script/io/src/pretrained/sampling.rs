//! Choosing the next token from its logits.

use nnscript_core::Result;

use crate::errors;

/// How the next token is chosen. By default it is the likeliest.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    /// Above zero, it is drawn from the softmax of the logits over this.
    pub temperature: f64,
    /// Only this many of the likeliest are drawn from.
    pub top_k: Option<usize>,
    /// Of those, only the fewest whose chances add up to this.
    pub top_p: Option<f64>,
}

impl Sampling {
    pub(super) fn check(&self) -> Result<()> {
        let Self {
            temperature,
            top_k,
            top_p,
        } = *self;
        let why = match (top_k, top_p) {
            _ if !(0.0..f64::INFINITY).contains(&temperature) => {
                format!("temperature must be zero or more, not {temperature}")
            }
            (Some(0), _) => "top_k must be 1 or more, not 0".into(),
            (_, Some(p)) if !(p > 0.0 && p <= 1.0) => {
                format!("top_p must be above 0 and at most 1, not {p}")
            }
            (Some(_), _) | (_, Some(_)) if !self.draws() => {
                "top_k and top_p have no effect unless temperature is above 0".into()
            }
            _ => return Ok(()),
        };
        Err(errors::argument(why))
    }

    pub(super) fn draws(&self) -> bool {
        self.temperature > 0.0
    }

    /// The token for a number `drawn` evenly from 0 to below 1.
    pub(super) fn choose(&self, logits: &[f32], drawn: f64) -> usize {
        let likelier_first =
            |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
        let best = (0..logits.len()).min_by(likelier_first).unwrap_or(0);
        if !self.draws() {
            return best;
        }
        let mut tokens = Vec::from_iter(0..logits.len());
        if let Some(count) = self.top_k.filter(|&count| count < tokens.len()) {
            tokens.select_nth_unstable_by(count, likelier_first);
            tokens.truncate(count);
        }
        if self.top_k.is_some() || self.top_p.is_some() {
            tokens.sort_unstable_by(likelier_first);
        }

        let mut total = 0.0;
        let mut running_totals = Vec::from_iter(tokens.iter().map(|&token| {
            total += (f64::from(logits[token] - logits[best]) / self.temperature).exp();
            total
        }));
        if let Some(share) = self.top_p {
            running_totals.truncate(running_totals.partition_point(|&sum| sum < share * total) + 1);
        }
        let target = drawn * running_totals.last().unwrap_or(&0.0);
        tokens
            .get(running_totals.partition_point(|&sum| sum <= target))
            .copied()
            .unwrap_or(best)
    }
}

#[cfg(test)]
mod tests {
    use super::Sampling;

    /// How often each token is chosen, out of a hundred evenly spread draws.
    fn counts(temperature: f64, top_k: Option<usize>, top_p: Option<f64>) -> [usize; 4] {
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
        };
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 4];
        for draw in 0..100 {
            counts[sampling.choose(&logits, (f64::from(draw) + 0.5) / 100.0)] += 1;
        }
        counts
    }

    #[test]
    fn tokens_are_chosen_by_their_chances() {
        assert_eq!(counts(0.0, None, None), [0, 100, 0, 0]);
        assert_eq!(counts(1.0, None, None), [10, 40, 20, 30]);
        assert_eq!(counts(0.5, None, None), [3, 54, 13, 30]);
        assert_eq!(counts(1.0, Some(2), None), [0, 57, 0, 43]);
        assert_eq!(counts(1.0, None, Some(0.75)), [0, 44, 22, 34]);
        assert_eq!(counts(1.0, Some(3), Some(0.75)), [0, 57, 0, 43]);
    }
}
