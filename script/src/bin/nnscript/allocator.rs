//! The process's allocator. It counts the bytes in use, and sees to it that freed memory goes back to the
//! system rather than into a pool.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[global_allocator]
static ALLOCATOR: Counting = Counting { bytes: AtomicUsize::new(0) };

/// The bytes that the whole process has allocated and not yet freed.
pub fn heap_bytes() -> usize {
    ALLOCATOR.bytes.load(Relaxed)
}

/// Fixes glibc's thresholds. Left alone they rise with each large block freed, until up to 64 MiB of free
/// memory is never given back.
pub fn keep_trimming() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` only sets a parameter, and no other thread has started.
        unsafe { libc::mallopt(threshold, mapped::SMALLEST as libc::c_int) };
    }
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

// SAFETY: a block's layout alone decides whether it is mapped or comes from `System`, so each is resized
// and freed by whichever made it. Both meet the layout or return null.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        #[cfg(target_os = "linux")]
        if mapped::suits(layout) {
            return self.count(mapped::map(layout.size()), layout.size(), 0);
        }
        // SAFETY: the caller's promises are passed on.
        self.count(unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        #[cfg(target_os = "linux")]
        if mapped::suits(layout) {
            // Fresh pages are zero.
            return self.count(mapped::map(layout.size()), layout.size(), 0);
        }
        // SAFETY: the caller's promises are passed on.
        self.count(unsafe { System.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.bytes.fetch_sub(layout.size(), Relaxed);
        #[cfg(target_os = "linux")]
        if mapped::suits(layout) {
            // SAFETY: with this layout, the block came from `map`.
            return unsafe { mapped::unmap(block, layout.size()) };
        }
        // SAFETY: with this layout, the block came from `System`.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        #[cfg(target_os = "linux")]
        // SAFETY: the caller promises that `size` makes a valid layout and that `block` has `layout`. The
        // copy is between two live blocks and fits in both.
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            if mapped::suits(layout) && mapped::suits(resized) {
                return self.count(mapped::remap(block, layout.size(), size), size, layout.size());
            }
            if mapped::suits(layout) || mapped::suits(resized) {
                let moved = self.alloc(resized);
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                    self.dealloc(block, layout);
                }
                return moved;
            }
        }
        // SAFETY: the block came from `System` and stays with it.
        self.count(unsafe { System.realloc(block, layout, size) }, size, layout.size())
    }
}

/// Large blocks, straight from the kernel.
#[cfg(target_os = "linux")]
mod mapped {
    use std::alloc::Layout;
    use std::ptr::null_mut;

    pub const SMALLEST: usize = 1 << 20;
    const HUGE_PAGE: usize = 2 << 20;
    const SMALLEST_PAGE: usize = 4 << 10;
    const LARGEST_PAGE: usize = 64 << 10;

    pub fn suits(layout: Layout) -> bool {
        layout.size() >= SMALLEST && layout.align() <= SMALLEST_PAGE
    }

    fn length(size: usize) -> usize {
        size.next_multiple_of(LARGEST_PAGE)
    }

    /// Aligns to huge pages where one fits: each saves 511 page faults.
    pub fn map(size: usize) -> *mut u8 {
        let length = length(size);
        let slack = if length >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and only whole pages of its slack are unmapped again.
        unsafe {
            let start = libc::mmap(null_mut(), length + slack, access, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return null_mut();
            }
            if slack == 0 {
                return start.cast();
            }
            let head = start.addr().wrapping_neg() % HUGE_PAGE;
            let block = start.byte_add(head);
            if head > 0 {
                libc::munmap(start, head);
            }
            libc::munmap(block.byte_add(length), slack - head);
            libc::madvise(block, length, libc::MADV_HUGEPAGE);
            block.cast()
        }
    }

    /// # Safety
    /// `block` must be a live mapping of `size` bytes from this module, and is not to be used afterwards.
    pub unsafe fn unmap(block: *mut u8, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(block.cast(), length(size)) };
    }

    /// # Safety
    /// As for [`unmap`], except that `block` stays valid if null is returned.
    pub unsafe fn remap(block: *mut u8, size: usize, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        let moved =
            unsafe { libc::mremap(block.cast(), length(size), length(new_size), libc::MREMAP_MAYMOVE) };
        if moved == libc::MAP_FAILED { null_mut() } else { moved.cast() }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn contents_survive_growing_and_shrinking_across_every_threshold() {
        let mut values: Vec<u32> = Vec::new();
        for value in 0..2_000_000 {
            values.push(value);
        }
        for length in [1_000_000, 300_000, 100] {
            values.truncate(length);
            values.shrink_to_fit();
            assert!(values.iter().copied().eq(0..length as u32));
        }
    }

    #[test]
    fn a_block_that_cannot_be_had_is_an_error() {
        assert!(Vec::<u8>::new().try_reserve_exact(isize::MAX as usize / 2).is_err());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn large_blocks_are_zeroed_and_start_on_a_huge_page() {
        let block = vec![0u8; (5 << 20) + 1];
        assert_eq!(block.as_ptr().addr() % (2 << 20), 0);
        assert!(block.iter().all(|&byte| byte == 0));
    }
}
