//! Small blocks that the script's thread has freed, kept for its next requests. Building and
//! planning a model makes thousands, and the system's allocator is slower over each.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::null_mut;

/// The alignments of ordinary values and of tensors. A class of blocks is a multiple of one of
/// them.
const GRAINS: [usize; 2] = [16, 64];
const CLASSES_A_GRAIN: usize = 128;
/// Past this, all that waits is given back, so that sizes which have gone out of use take no room.
const MOST_WAITING: usize = 1 << 19;

struct Lists {
    is_on: Cell<bool>,
    bytes: Cell<usize>,
    /// The first block of each class. A block that waits starts with the address of the next.
    heads: [Cell<*mut u8>; GRAINS.len() * CLASSES_A_GRAIN],
}

thread_local! {
    static LISTS: Lists = const {
        Lists {
            is_on: Cell::new(false),
            bytes: Cell::new(0),
            heads: [const { Cell::new(null_mut()) }; _],
        }
    };
}

/// `LISTS.with`, which is not inlined around a body of any size.
#[inline(always)]
fn with_lists<R>(body: impl FnOnce(&Lists) -> R) -> R {
    // SAFETY: the lists have no destructor, so they last as long as this thread does.
    body(unsafe { &*LISTS.with(std::ptr::from_ref) })
}

/// Has the calling thread recycle from now on. What it has waiting when it ends is never freed.
pub fn begin() {
    LISTS.with(|lists| lists.is_on.set(true));
}

#[derive(Clone, Copy, PartialEq)]
struct Class(usize);

impl Class {
    #[inline(always)]
    fn of(layout: Layout) -> Option<Self> {
        let (first, grain) = if layout.align() <= GRAINS[0] {
            (0, GRAINS[0])
        } else {
            (CLASSES_A_GRAIN, GRAINS[1])
        };
        let index = layout.size().wrapping_sub(1) / grain;
        (index < CLASSES_A_GRAIN && layout.align() <= grain).then_some(Self(first + index))
    }

    #[inline(always)]
    fn layout(self) -> Layout {
        let grain = GRAINS[usize::from(self.0 >= CLASSES_A_GRAIN)];
        // SAFETY: a grain is a power of two, and the size is small.
        unsafe { Layout::from_size_align_unchecked((self.0 % CLASSES_A_GRAIN + 1) * grain, grain) }
    }
}

/// There may be only one, since a thread's lists do not say whose blocks they hold.
pub struct Recycling<A>(pub A);

impl<A: GlobalAlloc> Recycling<A> {
    /// Gives back all that the calling thread has waiting.
    #[cold]
    pub fn empty(&self) {
        LISTS.with(|lists| {
            lists.bytes.set(0);
            for (class, head) in lists.heads.iter().enumerate() {
                let mut block = head.replace(null_mut());
                while !block.is_null() {
                    // SAFETY: a block that waits came from `self.0` with its class's layout, and
                    // holds the next.
                    unsafe {
                        let next = block.cast::<*mut u8>().read();
                        self.0
                            .dealloc(std::mem::replace(&mut block, next), Class(class).layout());
                    }
                }
            }
        });
    }
}

// SAFETY: on every thread, a layout that has a class is served by a block of that class's layout,
// which is at least as large and as aligned. A block is in a list only while it is free.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Recycling<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises, and a block that waits holds the next.
        unsafe {
            let Some(class) = Class::of(layout) else {
                return self.0.alloc(layout);
            };
            with_lists(|lists| {
                let head = &lists.heads[class.0];
                let layout = class.layout();
                if head.get().is_null() {
                    return self.0.alloc(layout);
                }
                lists.bytes.update(|bytes| bytes - layout.size());
                head.replace(head.get().cast::<*mut u8>().read())
            })
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises, and the write stays within the new block.
        unsafe {
            if Class::of(layout).is_none() {
                return self.0.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises, and every class has room and alignment for an address.
        unsafe {
            let Some(class) = Class::of(layout) else {
                return self.0.dealloc(block, layout);
            };
            with_lists(|lists| {
                if !lists.is_on.get() {
                    return self.0.dealloc(block, class.layout());
                }
                block
                    .cast::<*mut u8>()
                    .write(lists.heads[class.0].replace(block));
                lists.bytes.update(|bytes| bytes + class.layout().size());
                if lists.bytes.get() > MOST_WAITING {
                    self.empty();
                }
            });
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `block` has `layout` and that `size` makes a valid one.
        // The copy is between two live blocks, and fits in both.
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            match (Class::of(layout), Class::of(resized)) {
                (None, None) => return self.0.realloc(block, layout, size),
                (old, new) if old == new => return block,
                _ => {}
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

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn a_freed_block_serves_its_class_again_and_few_wait() {
        begin();
        let sevens = black_box(vec![7u8; 1000]);
        let address = sevens.as_ptr().addr();
        drop(sevens);
        let zeros = black_box(vec![0u8; 1001]);
        assert!(zeros.as_ptr().addr() == address && zeros.iter().all(|&byte| byte == 0));

        drop(black_box(vec![vec![1u8; 100]; 20_000]));
        assert!((1..=MOST_WAITING).contains(&LISTS.with(|lists| lists.bytes.get())));
        super::super::trim();
        assert!(LISTS.with(|lists| lists.heads.iter().all(|head| head.get().is_null())));
    }

    #[test]
    fn a_class_is_as_large_and_as_aligned_as_its_requests() {
        for layout in (0..9)
            .flat_map(|shift| (1..9000).map(move |size| Layout::from_size_align(size, 1 << shift)))
        {
            let layout = layout.unwrap();
            let served = Class::of(layout).map_or(layout, Class::layout);
            assert!(
                (layout.size()..layout.size() + 64).contains(&served.size())
                    && served.align() >= layout.align()
            );
        }
    }
}
