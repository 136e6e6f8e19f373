//! The board's heap, and how much of each kind of memory has been used.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use embedded_alloc::LlffHeap;

pub const HEAP_BYTES: usize = 128_000;

#[global_allocator]
pub static HEAP: Heap = Heap {
    blocks: LlffHeap::empty(),
    peak: AtomicUsize::new(0),
};

pub struct Heap {
    blocks: LlffHeap,
    peak: AtomicUsize,
}

impl Heap {
    pub fn start(&self, space: &'static mut [MaybeUninit<u8>]) {
        // SAFETY: the space is the heap's alone, for ever. A second start panics.
        unsafe {
            self.blocks
                .init(space.as_mut_ptr().expose_provenance(), space.len())
        }
    }

    pub fn used(&self) -> usize {
        self.blocks.used()
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        let block = unsafe { self.blocks.alloc(layout) };
        self.peak.fetch_max(self.used(), Relaxed);
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises.
        unsafe { self.blocks.dealloc(block, layout) }
    }
}

// From cortex-m-rt's linker script. Only their addresses mean anything.
unsafe extern "C" {
    static _stack_start: u32;
    static _stack_end: u32;
    static __veneer_limit: u32;
}

/// The deepest that the stack has been, found from the paint that start-up left on it, and its
/// size.
pub fn stack_bytes() -> (usize, usize) {
    let top = (&raw const _stack_start).addr();
    let bottom = (&raw const _stack_end).addr();
    // SAFETY: these addresses are the stack's RAM, and reading it changes nothing.
    let is_painted =
        |&address: &usize| unsafe { (address as *const u32).read_volatile() } == 0xCCCC_CCCC;
    (
        top - bottom - 4 * (bottom..top).step_by(4).take_while(is_painted).count(),
        top - bottom,
    )
}

/// The size of the image, which starts at address 0 and has this symbol last.
pub fn flash_bytes() -> usize {
    (&raw const __veneer_limit).addr()
}
