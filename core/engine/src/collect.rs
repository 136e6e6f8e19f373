//! Sorting and collecting for bookkeeping. The standard library's compile to kilobytes of code at
//! each use, which a microcontroller has no room for.

use alloc::{collections::BinaryHeap, vec::Vec};

use crate::error::Result;

/// An iterator of things that can fail.
pub trait TryVec<T>: Iterator<Item = Result<T>> + Sized {
    /// All the items, or the first error.
    fn try_vec(self) -> Result<Vec<T>> {
        let mut items = Vec::with_capacity(self.size_hint().0);
        for item in self {
            items.push(item?);
        }
        Ok(items)
    }
}

impl<T, I: Iterator<Item = Result<T>>> TryVec<T> for I {}

/// `items` by rising key. Those with equal keys keep their order.
pub fn sorted_by<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> usize) -> Vec<T> {
    let mut keys = Vec::new();
    let mut unsorted = Vec::new();
    for item in items {
        keys.push((key(&item), keys.len()));
        unsorted.push(Some(item));
    }
    let mut items = Vec::with_capacity(keys.len());
    for (_, index) in sorted(keys) {
        items.push(unsorted[index].take().expect("each index comes once"));
    }
    items
}

#[inline(never)]
fn sorted(mut keys: Vec<(usize, usize)>) -> Vec<(usize, usize)> {
    if cfg!(target_os = "none") {
        // Heapsort is slower, but far less code.
        return BinaryHeap::from(keys).into_sorted_vec();
    }
    keys.sort_unstable();
    keys
}
