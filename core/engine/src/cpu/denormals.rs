//! Temporarily flushing denormals (floats below about 1e-38) to zero. Many x86 processors take a
//! hundred times as long on them, and decaying averages and vanishing gradients are full of them.

/// The FTZ (flush to zero) and DAZ (denormals are zero) bits of the MXCSR register.
const FLUSH: u32 = 0x8040;

/// A guard that sets whether this thread flushes denormals, and restores the setting when dropped.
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
    // SAFETY: the value came from this thread's MXCSR with at most FTZ and DAZ changed, which every
    // x86-64 supports. Only kernels run with them set, and no address or bounds check depends on
    // how a tiny number rounds.
    unsafe {
        core::arch::asm!("ldmxcsr [{}]", in(reg) &raw const _bits, options(nostack, readonly))
    };
}
