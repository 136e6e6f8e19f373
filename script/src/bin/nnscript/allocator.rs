//! The process's allocator. It counts the bytes in use, and sees to it that freed memory goes back
//! to the system rather than into a pool.

#[cfg(target_os = "linux")]
mod linux;
mod recycling;

#[cfg(not(target_os = "linux"))]
use std::alloc::System as Source;

use cap::Cap;
#[cfg(target_os = "linux")]
use linux::Returning as Source;
use recycling::Recycling;
pub use recycling::begin as recycle_on_this_thread;

#[global_allocator]
static ALLOCATOR: Recycling<Cap<Source>> = Recycling(Cap::new(Source, usize::MAX));

/// The bytes that the whole process has allocated and not yet freed, and those that wait for a
/// [`trim`].
pub fn heap_bytes() -> usize {
    ALLOCATOR.0.allocated()
}

/// Gives back the few freed blocks that were waiting to be used again.
pub fn trim() {
    ALLOCATOR.empty();
    #[cfg(target_os = "linux")]
    linux::reuse(0);
}

/// To be called before any other thread starts.
pub fn configure() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    linux::fix_thresholds();
}

#[cfg(test)]
mod tests {
    #[derive(Clone, Copy)]
    #[repr(align(64))]
    struct Line(u32);

    #[test]
    fn contents_and_alignment_survive_growing_and_shrinking_across_every_threshold() {
        let mut plain = Vec::new();
        let mut aligned = Vec::new();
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
        assert!(
            std::hint::black_box(Vec::<u8>::new())
                .try_reserve_exact(isize::MAX as usize / 2)
                .is_err()
        );
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn large_blocks_are_zeroed_and_start_on_a_huge_page() {
        let block = vec![0u8; (5 << 20) + 1];
        assert_eq!(block.as_ptr().addr() % (2 << 20), 0);
        assert!(block.iter().all(|&byte| byte == 0));
    }
}
