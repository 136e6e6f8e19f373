//! The crate's one sort for bookkeeping. Each further use of the standard one would add 15 kB of code.

use alloc::vec::Vec;

/// `items` by rising key. Those with equal keys keep their order.
pub(crate) fn sorted_by<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> usize) -> Vec<T> {
    let mut items: Vec<Option<T>> = items.into_iter().map(Some).collect();
    let keys = items.iter().flatten().map(key).zip(0..).collect();
    sorted(keys).into_iter().filter_map(|(_, index)| items[index].take()).collect()
}

#[inline(never)]
fn sorted(mut keys: Vec<(usize, usize)>) -> Vec<(usize, usize)> {
    keys.sort_unstable();
    keys
}
