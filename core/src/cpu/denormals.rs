//! Counting numbers below about 1e-38 as zero for a while. Many x86 processors take a hundred times
//! as long over them, and decaying averages and vanishing gradients are full of them.

/// Flush to zero, and denormals are zero.
const FLUSH: u32 = 0x8040;

/// Changes whether the thread flushes them, until it is dropped.
pub(super) struct Flushing(u32);

impl Flushing {
    pub fn begin() -> Self {
        let before = control();
        set_control(before | FLUSH);
        Self(before)
    }

    pub fn suspend() -> Self {
        let before = control();
        set_control(before & !FLUSH);
        Self(before)
    }

    pub fn is_on() -> bool {
        control() & FLUSH == FLUSH
    }
}

impl Drop for Flushing {
    fn drop(&mut self) {
        set_control(self.0);
    }
}

fn control() -> u32 {
    #[allow(unused_mut)]
    let mut bits = 0;
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: it only writes the four bytes.
    unsafe {
        core::arch::asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags))
    };
    bits
}

fn set_control(_bits: u32) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: the bits are the thread's own, but for two that every x86-64 has. Only kernels run
    // under them, and no address or branch that safety rests on depends on how a tiny number rounds.
    unsafe {
        core::arch::asm!("ldmxcsr [{}]", in(reg) &raw const _bits, options(nostack, readonly))
    };
}
