//! Reductions, running sums and sorting. Sums are kept in double precision.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{
    collect::{TryVec, sorted_by},
    dtype::DType,
    error::Result,
    op::{CumulativeSum, Reduce, Reduction, Sort},
    tensor::{Tensor, TensorExt, apply},
};

macro_rules! over_everything {
    ($($name:ident $reduction:ident $doc:literal,)+) => {
        $(#[doc = $doc]
        pub fn $name(&self) -> Result<Self> {
            self.reduce(Reduction::$reduction, self.axes(), false)
        })+
    };
}

impl Tensor {
    /// Reduces `axes`, which vanish unless `keepdims` leaves them with size one.
    ///
    /// ```
    /// # use nnscript_engine::{Engine, Reduction};
    /// let x = Engine::cpu().tensor([2, 2], &[1, 5, 3, 2])?;
    /// assert_eq!(x.reduce(Reduction::Max, [0], false)?.to_vec::<i32>()?, [3, 5]);
    /// # Ok::<(), nnscript_engine::Error>(())
    /// ```
    pub fn reduce(
        &self,
        reduction: Reduction,
        axes: impl AsRef<[isize]>,
        keepdims: bool,
    ) -> Result<Self> {
        let axes = axes.as_ref();
        let runs = self.runs_of(axes)?;
        let run_by_run = |x: &Self| {
            let mut from_last = runs.iter().rev().cloned();
            from_last.try_fold(x.clone(), |x, axes| {
                x.apply(Reduce {
                    reduction,
                    axes,
                    keepdims,
                })
            })
        };
        match reduction {
            Reduction::Variance => Ok(self.moments(axes, keepdims)?.1),
            Reduction::ArgMin | Reduction::ArgMax if runs.len() > 1 => {
                bail!(
                    Argument,
                    "positions can be found along neighbouring axes only, not {axes:?}"
                )
            }
            Reduction::Sum | Reduction::Mean if runs.len() > 1 => {
                self.in_full_precision(run_by_run)
            }
            _ => run_by_run(self),
        }
    }

    /// The mean and the variance over `axes`.
    pub fn moments(&self, axes: impl AsRef<[isize]>, keepdims: bool) -> Result<(Self, Self)> {
        let axes = axes.as_ref();
        if let [axes] = &self.runs_of(axes)?[..] {
            let op = Reduce {
                reduction: Reduction::Variance,
                axes: axes.clone(),
                keepdims,
            };
            let outputs = apply(self.engine(), op, &[self])?;
            return Ok((outputs[1].clone(), outputs[0].clone()));
        }
        let mean_of = |x: &Self, keepdims| x.reduce(Reduction::Mean, axes, keepdims);
        let x = self.upcast()?;
        let rounded_mean = mean_of(&x, true)?;
        let centred = x.sub(&rounded_mean)?;
        // What rounding took from the mean would otherwise count as spread.
        let rounding = mean_of(&centred, true)?;
        let variance = mean_of(&centred.sub(&rounding)?.square()?, keepdims)?;
        let mut mean = rounded_mean;
        if !keepdims {
            mean = mean_of(&mean, false)?;
        }
        let dtype = self.dtype().or_float();
        Ok((mean.astype(dtype)?, variance.astype(dtype)?))
    }

    /// Every axis, for reducing over all of them.
    pub fn axes(&self) -> Vec<isize> {
        (0..self.rank() as isize).collect()
    }

    /// `axes` as runs of neighbours, in order. No axes make one empty run.
    fn runs_of(&self, axes: &[isize]) -> Result<Vec<Range<usize>>> {
        let sorted = sorted_by(
            axes.iter().map(|&axis| self.shape().axis(axis)).try_vec()?,
            |&axis| axis,
        );
        ensure!(
            sorted.windows(2).all(|pair| pair[0] != pair[1]),
            Argument,
            "an axis is named twice in {axes:?}"
        );
        let runs = sorted
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| run[0]..run[0] + run.len());
        Ok(runs.chain(axes.is_empty().then_some(0..0)).collect())
    }

    over_everything! {
        sum Sum "The total of all elements.",
        mean Mean "The average of all elements.",
        variance Variance "The mean squared distance of all elements from their mean.",
        min Min "The smallest element.",
        max Max "The largest element.",
    }

    /// The standard deviation of all elements.
    pub fn std(&self) -> Result<Self> {
        self.std_over(self.axes(), false)
    }

    /// The standard deviation over `axes`. Where that is zero, so is its gradient.
    pub fn std_over(&self, axes: impl AsRef<[isize]>, keepdims: bool) -> Result<Self> {
        self.in_full_precision(|x| {
            let variance = x.reduce(Reduction::Variance, axes, keepdims)?;
            // The root's slope at zero is infinite, so it is never taken there.
            let is_constant = variance.equal(0)?;
            is_constant.select(0, is_constant.select(1, variance)?.sqrt()?)
        })
    }

    /// The positions of the largest values along `axis`.
    pub fn argmax(&self, axis: isize) -> Result<Self> {
        self.reduce(Reduction::ArgMax, [axis], false)
    }

    /// The positions of the smallest values along `axis`.
    pub fn argmin(&self, axis: isize) -> Result<Self> {
        self.reduce(Reduction::ArgMin, [axis], false)
    }

    /// Whether any element along `axes` is true or not zero.
    pub fn any(&self, axes: impl AsRef<[isize]>, keepdims: bool) -> Result<Self> {
        self.astype(DType::Bool)?
            .reduce(Reduction::Sum, axes, keepdims)?
            .greater(0)
    }

    /// Whether every element along `axes` is true or not zero.
    pub fn all(&self, axes: impl AsRef<[isize]>, keepdims: bool) -> Result<Self> {
        self.equal(0)?.any(axes, keepdims)?.equal(0)
    }

    /// The running total along `axis`.
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        self.apply(CumulativeSum(self.shape().axis(axis)?))
    }

    /// In ascending order along `axis`, with NaN last.
    pub fn sort(&self, axis: isize) -> Result<Self> {
        self.along(axis, |x| x.apply(Sort))
    }

    /// The positions that would sort `axis`. Equal values keep their order.
    pub fn argsort(&self, axis: isize) -> Result<Self> {
        self.along(axis, |x| Ok(apply(x.engine(), Sort, &[x])?.swap_remove(1)))
    }
}
