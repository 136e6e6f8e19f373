//! A hash table of strings, since `alloc` has none and text needs a lookup for every word.

use alloc::{boxed::Box, vec, vec::Vec};

use crate::op::mix;

const EMPTY: usize = usize::MAX;

/// Numbers strings in the order that they are added.
pub(super) struct TokenTable {
    tokens: Vec<Box<str>>,
    /// Indices of tokens, placed by linear probing. At most half are taken.
    slots: Vec<usize>,
}

impl TokenTable {
    pub fn new() -> Self {
        Self {
            tokens: Vec::new(),
            slots: vec![EMPTY; 16],
        }
    }

    /// Where `token` is, or would go.
    fn slot(&self, token: &str) -> usize {
        let word = |bytes: &[u8]| {
            bytes
                .iter()
                .fold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        let hash = token.as_bytes().chunks(8).map(word).fold(0, mix);
        let mask = self.slots.len() - 1;
        let mut slot = hash as usize & mask;
        while self.slots[slot] != EMPTY && *self.tokens[self.slots[slot]] != *token {
            slot = (slot + 1) & mask;
        }
        slot
    }

    pub fn get(&self, token: &str) -> Option<usize> {
        Some(self.slots[self.slot(token)]).filter(|&index| index != EMPTY)
    }

    /// The number of `token`, which is added if it is new.
    pub fn add(&mut self, token: &str) -> usize {
        let slot = self.slot(token);
        if self.slots[slot] != EMPTY {
            return self.slots[slot];
        }
        self.slots[slot] = self.tokens.len();
        self.tokens.push(token.into());
        if 2 * self.tokens.len() > self.slots.len() {
            self.slots = vec![EMPTY; 2 * self.slots.len()];
            for index in 0..self.tokens.len() {
                let slot = self.slot(&self.tokens[index]);
                self.slots[slot] = index;
            }
        }
        self.tokens.len() - 1
    }

    pub fn into_tokens(self) -> Vec<Box<str>> {
        self.tokens
    }
}
