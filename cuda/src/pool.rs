//! Freed memory that is kept for the next tensor of its size, so that an eager operation neither calls the
//! driver's allocator nor waits for the GPU. All work is on one stream, so a block's new use follows its old one.

use std::collections::HashMap;

use nnscript_engine::backend::Address;

/// The most that is kept is this share of the device, in this many blocks.
const CAPACITY_SHARE: usize = 64;
const MAX_BYTES: usize = 256 << 20;
const MAX_BLOCKS: usize = 1024;

pub struct Pool {
    by_size: HashMap<usize, Vec<Address>>,
    blocks: usize,
    pub bytes: usize,
    most_bytes: usize,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self {
            by_size: HashMap::new(),
            blocks: 0,
            bytes: 0,
            most_bytes: MAX_BYTES.min(capacity / CAPACITY_SHARE),
        }
    }

    pub fn take(&mut self, bytes: usize) -> Option<Address> {
        let address = self.by_size.get_mut(&bytes)?.pop()?;
        self.blocks -= 1;
        self.bytes -= bytes;
        Some(address)
    }

    /// Takes a block in, and returns those that must now go back to the driver.
    pub fn put(&mut self, address: Address, bytes: usize) -> Vec<Address> {
        if bytes > self.most_bytes {
            return vec![address];
        }
        let is_full = self.bytes + bytes > self.most_bytes
            || self.blocks.max(self.by_size.len()) == MAX_BLOCKS;
        let evicted = if is_full { self.empty() } else { Vec::new() };
        self.by_size.entry(bytes).or_default().push(address);
        self.blocks += 1;
        self.bytes += bytes;
        evicted
    }

    pub fn empty(&mut self) -> Vec<Address> {
        self.blocks = 0;
        self.bytes = 0;
        self.by_size
            .drain()
            .flat_map(|(_, blocks)| blocks)
            .collect()
    }
}
