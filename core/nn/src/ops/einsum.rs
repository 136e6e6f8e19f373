//! Sums of products over named axes, as batched matmuls.
//!
//! Operands are contracted two at a time, from the left. For each pair, the axes fall into four
//! groups, which are merged so that one matmul does the work:
//!
//! ```text
//! [shared, left only, summed] @ [shared, summed, right only]  ->  [shared, left only, right only]
//! ```

use alloc::{format, string::String, vec, vec::Vec};

use super::diagonal;
use crate::{Reduction, Result, Size, Sizes, Tensor, collect::TryVec, ext::TensorExt, op::MatMul};

/// The name of an axis: a letter, or for one that `...` stands for, a digit that counts from the
/// last of those.
type Label = u8;

/// An equation such as `"ij,jk->ik"`, with each `...` spelled out.
pub(crate) struct Equation {
    pub operands: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    /// Reads `text` for operands of these ranks.
    pub fn parse(text: &str, ranks: &[usize]) -> Result<Self> {
        Self::read(&text.replace(' ', ""), ranks)
            .map_err(|error| error.within(format_args!("the equation {text:?}")))
    }

    fn read(text: &str, ranks: &[usize]) -> Result<Self> {
        let (inputs, output) = match text.split_once("->") {
            Some((inputs, output)) => (inputs, Some(output)),
            None => (text, None),
        };
        let terms = Vec::from_iter(inputs.split(','));
        ensure!(
            terms.len() == ranks.len(),
            Argument,
            "it has {} operand(s), but was given {}",
            terms.len(),
            ranks.len()
        );
        let mut operands = Vec::new();
        for (term, &rank) in terms.into_iter().zip(ranks) {
            let labels = labels(term, rank.saturating_sub(term.len().saturating_sub(3)))?;
            ensure!(
                labels.len() == rank,
                Shape,
                "{term:?} is for an operand that has {rank} axes"
            );
            operands.push(labels);
        }

        let all = operands.concat();
        let count = |labels: &[Label], label| labels.iter().filter(|&&it| it == label).count();
        let elided = (b'0'..=b'9').filter(|digit| all.contains(digit)).count();
        let output = match output {
            Some(term) => labels(term, elided)?,
            None => {
                let once = (b'A'..=b'z').filter(|&letter| count(&all, letter) == 1);
                labels("...", elided)?.into_iter().chain(once).collect()
            }
        };
        for &label in &output {
            ensure!(
                all.contains(&label) && count(&output, label) == 1,
                Argument,
                "the output's {:?} must be an axis of an operand, and appear once",
                char::from(label)
            );
        }
        Ok(Self { operands, output })
    }

    /// Its value for `operands`, which have the ranks that it was read for.
    pub fn evaluate(&self, operands: &[Tensor]) -> Result<Tensor> {
        let term = |(tensor, labels): (&Tensor, &Vec<Label>)| Term {
            tensor: tensor.clone(),
            labels: labels.clone(),
        };
        let terms = Vec::from_iter(operands.iter().zip(&self.operands).map(term));
        let mut terms = terms
            .iter()
            .map(|term| term.simplified(&terms))
            .try_vec()?
            .into_iter();
        let mut result = terms.next().expect("an equation has an operand");
        while let Some(next) = terms.next() {
            let mut needed = self.output.clone();
            needed.extend(terms.as_slice().iter().flat_map(|term| &term.labels));
            result = result.contract(&next, &needed)?;
        }
        result.summed_to(&self.output)?.ordered(&self.output)
    }
}

/// The labels of one term, whose `...` stands for `elided` axes.
fn labels(term: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, elided, after) = match term.split_once("...") {
        Some((before, after)) => (before, elided, after),
        None => (term, 0, ""),
    };
    ensure!(
        before
            .bytes()
            .chain(after.bytes())
            .all(|byte| byte.is_ascii_alphabetic()),
        Argument,
        "{term:?} must be letters, with at most one \"...\""
    );
    let digits = (0..elided as u8).rev().map(|index| b'0' + index);
    Ok(before.bytes().chain(digits).chain(after.bytes()).collect())
}

/// A tensor with a label for each axis.
#[derive(Clone)]
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Term {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn size(&self, label: Label) -> Option<Size> {
        self.axis(label).map(|axis| self.tensor.sizes().get(axis))
    }

    /// Without the axes of size one that are broadcast against the `others`, and with the diagonal
    /// of any label that it has twice.
    fn simplified(&self, others: &[Self]) -> Result<Self> {
        let mut term = self.clone();
        for (axis, &label) in self.labels.iter().enumerate().rev() {
            let own = self.tensor.sizes().get(axis);
            let mut sizes = others.iter().filter_map(|other| other.size(label));
            match sizes.find(|size| size.fixed() != Some(1)) {
                Some(_) if own.fixed() == Some(1) => {
                    term.tensor = term.tensor.squeeze_axis(axis as isize)?;
                    term.labels.remove(axis);
                }
                Some(size) => ensure!(
                    own.may_equal(&size),
                    Shape,
                    "einsum's axis {} has the sizes {size} and {own}, in the shapes {:?}",
                    name(label),
                    Vec::from_iter(others.iter().map(|other| other.tensor.shape()))
                ),
                None => {}
            }
        }
        while let Some([first, second]) = term.repeated_axes() {
            term.tensor = diagonal(&term.tensor, 0, [first as isize, second as isize])?;
            let label = term.labels.remove(second);
            term.labels.remove(first);
            term.labels.push(label);
        }
        Ok(term)
    }

    fn repeated_axes(&self) -> Option<[usize; 2]> {
        let pair = |(axis, &label)| Some([self.axis(label).filter(|&first| first < axis)?, axis]);
        self.labels.iter().enumerate().find_map(pair)
    }

    /// Summed over each axis that is not `kept`.
    fn summed_to(&self, kept: &[Label]) -> Result<Self> {
        let summed = (0..)
            .zip(&self.labels)
            .filter(|(_, label)| !kept.contains(label));
        let axes = Vec::from_iter(summed.map(|(axis, _)| axis));
        if axes.is_empty() {
            return Ok(self.clone());
        }
        Ok(Self {
            tensor: self.tensor.reduce(Reduction::Sum, axes, false)?,
            labels: self.labels_where(|label| kept.contains(&label)),
        })
    }

    fn labels_where(&self, is_wanted: impl Fn(Label) -> bool) -> Vec<Label> {
        self.labels
            .iter()
            .copied()
            .filter(|&label| is_wanted(label))
            .collect()
    }

    fn ordered(&self, labels: &[Label]) -> Result<Tensor> {
        if labels == self.labels {
            return Ok(self.tensor.clone());
        }
        let axes = labels.iter().filter_map(|&label| self.axis(label));
        self.tensor
            .permute(Vec::from_iter(axes.map(|axis| axis as isize)))
    }

    fn sizes(&self, labels: &[Label]) -> impl Iterator<Item = Size> {
        labels.iter().filter_map(|&label| self.size(label))
    }

    /// As a matrix of `rows` and `columns` for each of `shared`, and whether those are transposed,
    /// which saves a copy where the axes already lie that way.
    fn as_matrices(
        &self,
        shared: &[Label],
        rows: &[Label],
        columns: &[Label],
    ) -> Result<(Tensor, bool)> {
        let is_transposed = self.labels != [shared, rows, columns].concat()
            && self.labels == [shared, columns, rows].concat();
        let mut groups = if is_transposed {
            vec![columns, rows]
        } else {
            vec![rows, columns]
        };
        if !shared.is_empty() {
            groups.insert(0, shared);
        }
        let merged = |group: &&[Label]| {
            self.sizes(group)
                .fold(Size::from(1), |all, size| all * size)
        };
        let matrices = self
            .ordered(&groups.concat())?
            .reshape_to(Sizes::new(groups.iter().map(merged))?)?;
        Ok((matrices, is_transposed))
    }

    /// The product with `other`, summed over each axis that is not `needed`.
    fn contract(&self, other: &Self, needed: &[Label]) -> Result<Self> {
        let left = self.summed_to(&[needed, &other.labels].concat())?;
        let right = other.summed_to(&[needed, &self.labels].concat())?;
        let is_in_both = |label| left.axis(label).and(right.axis(label)).is_some();
        let shared = left.labels_where(|label| is_in_both(label) && needed.contains(&label));
        let summed = left.labels_where(|label| is_in_both(label) && !needed.contains(&label));
        let left_only = left.labels_where(|label| !is_in_both(label));
        let right_only = right.labels_where(|label| !is_in_both(label));

        let (a, a_is_transposed) = left.as_matrices(&shared, &left_only, &summed)?;
        let (b, b_is_transposed) = right.as_matrices(&shared, &summed, &right_only)?;
        let product = if summed.is_empty() {
            // With nothing to sum, one side is a column and the other a row.
            a * b
        } else {
            a.apply_as_f32(
                MatMul {
                    transposed: [a_is_transposed, b_is_transposed],
                },
                &[&b],
            )
        };
        let sizes = left
            .sizes(&shared)
            .chain(left.sizes(&left_only))
            .chain(right.sizes(&right_only));
        Ok(Self {
            tensor: product?.reshape_to(Sizes::new(sizes)?)?,
            labels: [&shared[..], &left_only, &right_only].concat(),
        })
    }
}

fn name(label: Label) -> String {
    if label.is_ascii_digit() {
        "...".into()
    } else {
        format!("{:?}", char::from(label))
    }
}

/// Einstein's summation, as NumPy's: `"bij,bjk->bik"` is a batch of matmuls.
pub fn einsum(equation: &str, operands: &[Tensor]) -> Result<Tensor> {
    let ranks = Vec::from_iter(operands.iter().map(Tensor::rank));
    Equation::parse(equation, &ranks)?.evaluate(operands)
}

/// The product summed over pairs of axes, one of `a` and one of `b`. The other axes of `a` come
/// first.
pub fn tensordot(a: &Tensor, b: &Tensor, pairs: &[[isize; 2]]) -> Result<Tensor> {
    let left = Vec::from_iter((b'a'..).take(a.rank()));
    let mut right = Vec::from_iter((b'A'..).take(b.rank()));
    for &[of_a, of_b] in pairs {
        right[b.shape().axis(of_b)?] = left[a.shape().axis(of_a)?];
    }
    let mut output = [&left[..], &right].concat();
    output.retain(|label| !(left.contains(label) && right.contains(label)));
    Equation {
        operands: vec![left, right],
        output,
    }
    .evaluate(&[a.clone(), b.clone()])
}

/// NumPy's `dot`: the product summed over the last axis of `a` and the last but one of `b`.
pub fn dot(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match (a.rank(), b.rank()) {
        (0, _) | (_, 0) => a * b,
        (_, 1 | 2) => a.matmul(b),
        _ => tensordot(a, b, &[[-1, -2]]),
    }
}

/// The matrix of each element of `a` times each of `b`.
pub fn outer(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.flatten()?.expand_dims(1)? * b.flatten()?
}
