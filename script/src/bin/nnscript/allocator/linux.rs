//! Memory that goes back to Linux when it is freed. Large blocks come straight from the kernel;
//! small ones come from `malloc`, which is told to let go of its free pages whenever they add up.
//!
//! No allocator that was tried gives memory back at once. After 80 MB of tensors of each of four
//! sizes had been made and dropped, glibc alone kept 84 MB resident, `dlmalloc` 83, `rlsf` 101,
//! `rusty_alloc` 118 and `mimalloc` 155. This keeps 2.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const LARGE: usize = 1 << 20;
/// How far the small blocks in use may fall below their peak before the difference is given back.
const MOST_IDLE: usize = 2 << 20;
const HUGE_PAGE: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4 << 10;
const LARGEST_PAGE: usize = 64 << 10;
const MALLOC_ALIGNMENT: usize = 2 * size_of::<usize>();

/// Left alone, glibc's thresholds rise with each large block freed, until 64 MiB may lie idle.
#[cfg(target_env = "gnu")]
pub fn fix_thresholds() {
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` only sets a parameter.
        unsafe { libc::mallopt(threshold, MOST_IDLE as libc::c_int) };
    }
}

/// The most bytes, and blocks, that wait to be used again. Fresh pages cost a loop of eager
/// operations more than its arithmetic does.
const MOST_SPARE: usize = 16 << 20;
const SPARE_BLOCKS: usize = 6;

/// The address and the length of each large block that was just freed, or zeros. They go back as
/// soon as a block of another size is wanted, so they never add to the peak.
static SPARE: Mutex<[(usize, usize); SPARE_BLOCKS]> = Mutex::new([(0, 0); SPARE_BLOCKS]);
static SMALL_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Since the last trim. A race can only make one come early or late.
static SMALL_PEAK: AtomicUsize = AtomicUsize::new(0);

pub struct Returning;

/// A spare block of this length, or else null, with all of them given back.
pub fn reuse(length: usize) -> *mut u8 {
    let Ok(mut spare) = SPARE.try_lock() else {
        return null_mut();
    };
    if let Some(block) = spare
        .iter_mut()
        .find(|block| block.1 == length && length > 0)
    {
        return std::ptr::with_exposed_provenance_mut(std::mem::take(block).0);
    }
    for (address, length) in spare
        .iter_mut()
        .map(std::mem::take)
        .filter(|block| block.1 > 0)
    {
        // SAFETY: it is a whole mapping from `map`, which was freed.
        unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(address), length) };
    }
    null_mut()
}

/// Takes a freed block as a spare, if there is room.
fn keep(block: *mut u8, length: usize) -> bool {
    let Ok(mut spare) = SPARE.try_lock() else {
        return false;
    };
    let has_room = length <= MOST_SPARE - spare.iter().map(|block| block.1).sum::<usize>();
    let place = spare.iter_mut().find(|block| has_room && block.1 == 0);
    place
        .map(|place| *place = (block.expose_provenance(), length))
        .is_some()
}

/// By itself, glibc gives back only the top of its heap, which one live block is enough to pin.
fn note_small(gained: usize, lost: usize) {
    let change = gained.wrapping_sub(lost);
    let bytes = SMALL_BYTES.fetch_add(change, Relaxed).wrapping_add(change);
    let peak = SMALL_PEAK.load(Relaxed);
    if bytes > peak {
        SMALL_PEAK.store(bytes, Relaxed);
    } else if peak - bytes > MOST_IDLE {
        SMALL_PEAK.store(bytes, Relaxed);
        #[cfg(target_env = "gnu")]
        // SAFETY: `malloc_trim` touches only free memory, under malloc's own locks.
        unsafe {
            libc::malloc_trim(0);
        }
    }
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= SMALLEST_PAGE
}

// SAFETY: a block's layout alone decides where it comes from, so each is resized and freed by
// whichever made it. Each source meets the layout or returns null.
unsafe impl GlobalAlloc for Returning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_large(layout) {
            let spare = reuse(mapped_length(layout.size()));
            return if spare.is_null() {
                map(layout.size())
            } else {
                spare
            };
        }
        let block = malloc(layout);
        if !block.is_null() {
            note_small(layout.size(), 0);
        }
        block
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises, and the write stays within the new block.
        unsafe {
            if is_large(layout) {
                // Fresh pages are zero already.
                reuse(0);
                return map(layout.size());
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_large(layout) {
            let length = mapped_length(layout.size());
            if !keep(block, length) {
                // SAFETY: with this layout, the block is a whole mapping from `map`.
                unsafe { libc::munmap(block.cast(), length) };
            }
        } else {
            // SAFETY: with this layout, the block came from `malloc`.
            unsafe { free(block, layout) };
            note_small(0, layout.size());
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `block` has `layout` and that `size` makes a valid one.
        // The copy is between two live blocks, and fits in both.
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            if is_large(layout) && is_large(resized) {
                let old = mapped_length(layout.size());
                let new = mapped_length(size);
                let moved = libc::mremap(block.cast(), old, new, libc::MREMAP_MAYMOVE);
                return if moved == libc::MAP_FAILED {
                    null_mut()
                } else {
                    moved.cast()
                };
            }
            let moved = self.alloc(resized);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// Aligns by hand, keeping the true start just before the block. `memalign` looks for a hole larger
/// than the block, so it never reuses the one that a tensor of the same size has left, and the heap
/// creeps.
fn malloc(layout: Layout) -> *mut u8 {
    let align = layout.align();
    // SAFETY: the start is aligned for two pointers, so the block begins from that many bytes up to
    // `align` bytes after it. That leaves room for the pointer before the block, and for the block.
    unsafe {
        if align <= MALLOC_ALIGNMENT {
            return libc::malloc(layout.size().max(align)).cast();
        }
        let start = libc::malloc(layout.size() + align).cast::<u8>();
        if start.is_null() {
            return start;
        }
        let block = start.add(align - start.addr() % align);
        block.cast::<*mut u8>().sub(1).write(start);
        block
    }
}

/// # Safety
/// `block` must be alive, and have come from [`malloc`] with this layout.
unsafe fn free(block: *mut u8, layout: Layout) {
    // SAFETY: the caller's promise; `malloc` left the start before any block that it aligned.
    unsafe {
        let start = if layout.align() <= MALLOC_ALIGNMENT {
            block
        } else {
            block.cast::<*mut u8>().sub(1).read()
        };
        libc::free(start.cast());
    }
}

fn mapped_length(size: usize) -> usize {
    size.next_multiple_of(LARGEST_PAGE)
}

/// Aligns to huge pages where one fits: each saves 511 page faults.
fn map(size: usize) -> *mut u8 {
    let length = mapped_length(size);
    let slack = if length >= HUGE_PAGE { HUGE_PAGE } else { 0 };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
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
