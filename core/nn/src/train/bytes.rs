//! Adding up sizes in bytes.

/// The sum of `sizes`. It saturates, because a model can be planned that is far too large to run.
pub(crate) fn saturating_sum(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}
