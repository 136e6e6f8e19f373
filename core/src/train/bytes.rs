//! Adding up sizes in bytes.

/// Saturating, since a model may be far larger than the machine.
pub(crate) fn saturating_sum(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}
