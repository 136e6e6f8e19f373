//! What the operating system says about this process's memory.

use nnscript::ProcessMemory;

use crate::allocator;

/// The heap, the resident set and its peak, as far as this system tells.
pub fn memory() -> ProcessMemory {
    allocator::trim();
    let heap_bytes = Some(allocator::heap_bytes());
    let rss_bytes = memory_stats::memory_stats().map(|stats| stats.physical_mem);
    // The system's high-water mark can lag behind the present.
    let peak_rss_bytes = peak_rss().map(|peak| peak.max(rss_bytes.unwrap_or(0)));
    ProcessMemory {
        heap_bytes,
        rss_bytes,
        peak_rss_bytes,
    }
}

// Neither `memory-stats` nor `sysinfo` gives the peak.
// Linux's `getrusage` would include the peak of whichever process launched this one.
#[cfg(target_os = "linux")]
fn peak_rss() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? * 1024)
}

#[cfg(target_os = "macos")]
fn peak_rss() -> Option<usize> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: `getrusage` fills the whole structure when it returns 0.
    unsafe {
        (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0)
            .then(|| usage.assume_init().ru_maxrss as usize)
    }
}

#[cfg(windows)]
fn peak_rss() -> Option<usize> {
    use windows_sys::Win32::System::ProcessStatus::{
        K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS,
    };
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: a process may always ask about itself, and the structure has the size that is given.
    let is_known =
        unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) } != 0;
    is_known.then_some(counters.PeakWorkingSetSize)
}

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
fn peak_rss() -> Option<usize> {
    None
}
