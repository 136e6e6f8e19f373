//! A hash table of strings, since `alloc` has none and text needs a lookup for every word.

use alloc::{boxed::Box, vec, vec::Vec};

use crate::op::mix;

/// A token's length and its first and last bytes. That is all of most words, so they are compared
/// without following a pointer.
#[derive(Clone, Copy, PartialEq)]
struct Key {
    ends: [u64; 2],
    len: usize,
}

impl Key {
    const WHOLE_UP_TO: usize = 16;

    fn of(token: &[u8]) -> Self {
        let ends = if let (Some(&first), Some(&last)) = (token.first_chunk(), token.last_chunk()) {
            [first, last].map(u64::from_le_bytes)
        } else if let (Some(&first), Some(&last)) = (token.first_chunk(), token.last_chunk()) {
            [first, last].map(|bytes| u32::from_le_bytes(bytes).into())
        } else if let (Some(&first), Some(&last)) = (token.first(), token.last()) {
            [
                u16::from_le_bytes([first, token[token.len() / 2]]).into(),
                last.into(),
            ]
        } else {
            [0; 2]
        };
        Self {
            ends,
            len: token.len(),
        }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    key: Key,
    index: usize,
}

const NO_TOKEN: usize = usize::MAX;
const EMPTY: Slot = Slot {
    key: Key {
        ends: [0; 2],
        len: 0,
    },
    index: NO_TOKEN,
};

/// Numbers strings in the order that they are added.
pub(super) struct TokenTable {
    tokens: Vec<Box<str>>,
    /// Placed by linear probing. At most half are taken.
    slots: Vec<Slot>,
}

impl TokenTable {
    pub fn new() -> Self {
        Self {
            tokens: Vec::new(),
            slots: vec![EMPTY; 16],
        }
    }

    /// Where `token` is, or would go.
    #[inline]
    fn place(&self, token: &str) -> usize {
        let key = Key::of(token.as_bytes());
        let is_whole = key.len <= Key::WHOLE_UP_TO;
        let mut hash = mix(key.ends[0], key.ends[1].wrapping_add(key.len as u64));
        if !is_whole {
            let (words, _) = token.as_bytes().as_chunks();
            hash = words
                .iter()
                .copied()
                .map(u64::from_le_bytes)
                .fold(hash, mix);
        }
        let mask = self.slots.len() - 1;
        let mut place = hash as usize & mask;
        loop {
            let Slot { key: other, index } = self.slots[place];
            if index == NO_TOKEN || (other == key && (is_whole || *self.tokens[index] == *token)) {
                return place;
            }
            place = (place + 1) & mask;
        }
    }

    #[inline]
    pub fn get(&self, token: &str) -> Option<usize> {
        Some(self.slots[self.place(token)].index).filter(|&index| index != NO_TOKEN)
    }

    /// The number of `token`, which is added if it is new.
    pub fn add(&mut self, token: &str) -> usize {
        if let Some(index) = self.get(token) {
            return index;
        }
        let newest = self.tokens.len();
        self.tokens.push(token.into());
        let mut unplaced = newest..=newest;
        if 2 * self.tokens.len() > self.slots.len() {
            self.slots = vec![EMPTY; 2 * self.slots.len()];
            unplaced = 0..=newest;
        }
        for index in unplaced {
            let token = &self.tokens[index];
            let place = self.place(token);
            self.slots[place] = Slot {
                key: Key::of(token.as_bytes()),
                index,
            };
        }
        newest
    }

    pub fn into_tokens(self) -> Vec<Box<str>> {
        self.tokens
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::String;

    use super::*;

    #[test]
    fn tokens_that_differ_in_any_one_byte_are_told_apart() {
        let mut tokens = Vec::new();
        for len in 0..40 {
            let with_b_at =
                |at| String::from_iter((0..len).map(|it| if it == at { 'b' } else { '\0' }));
            tokens.extend((0..=len).map(with_b_at));
        }
        let mut table = TokenTable::new();
        for (index, token) in tokens.iter().enumerate() {
            assert_eq!(table.get(token), None);
            assert_eq!(table.add(token), index);
        }
        for (index, token) in tokens.iter().enumerate() {
            assert_eq!(table.get(token), Some(index));
        }
    }
}
