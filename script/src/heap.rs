//! Counts each thread's heap, which is how a script's arrays and strings are bounded. Rhai's own
//! size limits hold for one value at a time, and make every `push` walk the whole array.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// Allocated less freed, by this thread. It wraps, so only differences mean anything.
    static BALANCE: Cell<usize> = const { Cell::new(0) };
}

/// Wraps the program's allocator, so that [`Runner::heap_limit`](crate::Runner::heap_limit) can be
/// kept.
///
/// ```
/// #[global_allocator]
/// static HEAP: nnscript::HeapMeter = nnscript::HeapMeter(std::alloc::System);
/// # fn main() {}
/// ```
#[derive(Debug)]
pub struct HeapMeter<A = System>(pub A);

/// A reading of this thread's heap to measure from.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

impl Mark {
    pub fn now() -> Self {
        Self(BALANCE.get())
    }

    /// How much more the thread holds than it did then.
    pub fn growth(self) -> usize {
        BALANCE
            .get()
            .wrapping_sub(self.0)
            .cast_signed()
            .max(0)
            .cast_unsigned()
    }
}

/// Whether a [`HeapMeter`] is the program's allocator.
pub(crate) fn is_metered() -> bool {
    // The compiler takes it that allocating changes nothing else, so it must not see both at once.
    let read = std::hint::black_box(Mark::now as fn() -> Mark);
    let before = read();
    let _probe = std::hint::black_box(Box::new(0u8));
    read().0 != before.0
}

fn count(block: *mut u8, gained: usize, lost: usize) -> *mut u8 {
    if !block.is_null() {
        BALANCE.set(BALANCE.get().wrapping_add(gained).wrapping_sub(lost));
    }
    block
}

// SAFETY: every call is passed on unchanged, and the count neither allocates nor panics.
unsafe impl<A: GlobalAlloc> GlobalAlloc for HeapMeter<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        count(unsafe { self.0.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises.
        count(unsafe { self.0.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises.
        unsafe { self.0.dealloc(count(block, 0, layout.size()), layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises.
        count(
            unsafe { self.0.realloc(block, layout, size) },
            size,
            layout.size(),
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::{Cause, Host, Runner};

    #[test]
    fn a_heap_limit_that_nothing_counts_is_refused() {
        struct Quiet;
        impl Host for Quiet {
            fn print(&self, _: &str) {}
        }
        let runner = Runner::new(&nnscript_core::Engine::cpu(), Quiet).heap_limit(1 << 30);
        let error = runner.run("any", "1").unwrap_err();
        assert!(
            error.cause() == Cause::Usage && error.message().contains("HeapMeter"),
            "{error}"
        );
    }
}
