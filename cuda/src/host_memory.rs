//! How much of the host's memory may be pinned for a GPU to read.

/// Whether `bytes` more may be pinned beside `pinned`. Pinned memory cannot be paged out, and Linux would
/// rather kill a process than refuse it, so half of what is there is left alone. Windows has its own limit.
pub fn may_pin(bytes: usize, pinned: usize) -> bool {
    let number = |path: &str, label: &str| -> Option<usize> {
        std::fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
    };
    let bounds = [
        number("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes * 1024 + pinned),
        number("/sys/fs/cgroup/memory.max", ""),
        number("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
    ];
    bounds.into_iter().flatten().all(|bound| pinned.saturating_add(bytes) <= bound / 2)
}
