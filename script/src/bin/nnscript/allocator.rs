//! The process's allocator. It counts the bytes in use, and sees to it that freed memory goes back to the
//! system rather than into a pool.

#[cfg(target_os = "linux")]
mod linux;
mod recycling;

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use recycling::Recycling;
pub use recycling::begin as recycle_on_this_thread;

#[cfg(target_os = "linux")]
static SOURCE: linux::Returning = linux::Returning::new();
#[cfg(not(target_os = "linux"))]
static SOURCE: std::alloc::System = std::alloc::System;

#[global_allocator]
static ALLOCATOR: Recycling<Counting> = Recycling(Counting { bytes: AtomicUsize::new(0) });

/// The bytes that the whole process has allocated and not yet freed, and those that wait for a [`trim`].
pub fn heap_bytes() -> usize {
    ALLOCATOR.0.bytes.load(Relaxed)
}

/// Gives back the few freed blocks that were waiting to be used again.
pub fn trim() {
    ALLOCATOR.empty();
    #[cfg(target_os = "linux")]
    SOURCE.reuse(0);
}

/// To be called before any other thread starts.
pub fn configure() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    linux::fix_thresholds();
}

struct Counting {
    bytes: AtomicUsize,
}

impl Counting {
    fn count(&self, block: *mut u8, gained: usize, lost: usize) -> *mut u8 {
        if !block.is_null() {
            self.bytes.fetch_add(gained.wrapping_sub(lost), Relaxed);
        }
        block
    }
}

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        self.count(unsafe { SOURCE.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        self.count(unsafe { SOURCE.alloc_zeroed(layout) }, layout.size(), 0)
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises.
        unsafe { SOURCE.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises.
        self.count(unsafe { SOURCE.realloc(block, layout, size) }, size, layout.size())
    }
}

#[cfg(test)]
mod tests {
    #[derive(Clone, Copy)]
    #[repr(align(64))]
    struct Line(u32);

    #[test]
    fn contents_and_alignment_survive_growing_and_shrinking_across_every_threshold() {
        let (mut plain, mut aligned) = (Vec::new(), Vec::new());
        for value in 0..100_000 {
            plain.push([value; 16]);
            aligned.push(Line(value));
        }
        for length in [50_000, 20_000, 100, 1] {
            plain.truncate(length);
            plain.shrink_to_fit();
            aligned.truncate(length);
            aligned.shrink_to_fit();
            assert!(plain.iter().map(|line| line[15]).eq(0..length as u32));
            assert!(aligned.iter().map(|line| line.0).eq(0..length as u32));
            assert_eq!(aligned.as_ptr().addr() % 64, 0);
        }
    }

    #[test]
    fn a_block_that_cannot_be_had_is_an_error() {
        assert!(std::hint::black_box(Vec::<u8>::new()).try_reserve_exact(isize::MAX as usize / 2).is_err());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn large_blocks_are_zeroed_and_start_on_a_huge_page() {
        let block = vec![0u8; (5 << 20) + 1];
        assert_eq!(block.as_ptr().addr() % (2 << 20), 0);
        assert!(block.iter().all(|&byte| byte == 0));
    }
}
