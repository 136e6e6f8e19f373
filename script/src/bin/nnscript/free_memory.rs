//! What this process could still take before the system killed it, refused it or ran out of swap.

#[cfg(target_os = "linux")]
mod linux;

#[cfg(target_os = "linux")]
pub use linux::bytes;

/// What the machine has left, swap included.
#[cfg(not(target_os = "linux"))]
pub fn bytes() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // It gives zeros on a system that it does not know.
    let free =
        (system.total_memory() > 0).then(|| system.available_memory() + system.free_swap())?;
    Some(free.try_into().unwrap_or(usize::MAX))
}
