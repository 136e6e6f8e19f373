//! What this process could still take before Linux killed it.
//!
//! `sysinfo` reads only the control group at the root of the mount, so it misses the limit of a
//! scheduler's job. It also counts cached files as used, which would refuse a fit after a large
//! file had been read.

use std::path::Path;

/// Where one version of control groups keeps its figures.
struct Hierarchy {
    /// As `/proc/self/cgroup` lists it.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    /// The entries of `memory.stat` that cannot make way, as cached files can.
    held: [&'static str; 2],
    swap_limit: &'static str,
    swap_includes_memory: bool,
    /// The entries of `memory.stat` with the least of each limit over all the groups above, even
    /// hidden ones.
    inherited_limit: Option<&'static str>,
    inherited_swap_limit: Option<&'static str>,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "memory",
        mount: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        held: ["total_rss ", "total_shmem "],
        swap_limit: "memory.memsw.limit_in_bytes",
        swap_includes_memory: true,
        inherited_limit: Some("hierarchical_memory_limit "),
        inherited_swap_limit: Some("hierarchical_memsw_limit "),
    },
    Hierarchy {
        controller: "",
        mount: "/sys/fs/cgroup",
        limit: "memory.max",
        held: ["anon ", "shmem "],
        swap_limit: "memory.swap.max",
        swap_includes_memory: false,
        inherited_limit: None,
        inherited_swap_limit: None,
    },
];

/// The least that the machine and each control group around this process have left, swap included.
pub fn bytes() -> Option<usize> {
    let free = according_to(&|path| std::fs::read_to_string(path).ok())?;
    Some(free.try_into().unwrap_or(usize::MAX))
}

fn according_to(read: &dyn Fn(&Path) -> Option<String>) -> Option<u64> {
    let machine = read("/proc/meminfo".as_ref())?;
    let mut memory = number(&machine, "MemAvailable:")?.saturating_mul(1024);
    let mut swap = number(&machine, "SwapFree:")
        .unwrap_or(0)
        .saturating_mul(1024);
    let mut both = u64::MAX;
    for line in read("/proc/self/cgroup".as_ref())
        .unwrap_or_default()
        .lines()
    {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let is_listed =
            |known: &&Hierarchy| controllers.split(',').any(|name| name == known.controller);
        let Some(hierarchy) = HIERARCHIES.iter().find(is_listed) else {
            continue;
        };
        // A scheduler sets its limit further up, and a container may be shown only its own group,
        // as the root.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let file =
                |name| read(&Path::new(hierarchy.mount).join(group).join(name)).unwrap_or_default();
            let figures = file("memory.stat");
            let held = hierarchy
                .held
                .iter()
                .filter_map(|name| number(&figures, name))
                .sum();
            let least = |own, inherited: Option<&str>| {
                let inherited = inherited.and_then(|entry| number(&figures, entry));
                number(&file(own), "")
                    .into_iter()
                    .chain(inherited)
                    .min()
                    .unwrap_or(u64::MAX)
            };
            let limit = least(hierarchy.limit, hierarchy.inherited_limit);
            let swap_limit = least(hierarchy.swap_limit, hierarchy.inherited_swap_limit);
            memory = memory.min(limit.saturating_sub(held));
            if hierarchy.swap_includes_memory {
                let swapped = number(&figures, "total_swap ").unwrap_or(0);
                both = both.min(swap_limit.saturating_sub(held + swapped));
            } else {
                let swapped = number(&file("memory.swap.current"), "").unwrap_or(0);
                swap = swap.min(swap_limit.saturating_sub(swapped));
            }
        }
    }
    Some(memory.saturating_add(swap).min(both))
}

/// The number after `label` at the start of a line. There is none for `max`.
fn number(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(label)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_LIMIT: &str = "9223372036854771712\n";

    /// On a machine with 1,024,000 bytes free, and 10,240 of swap. `files` are under
    /// `/sys/fs/cgroup`.
    fn free(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let machine =
            "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable:    1000 kB\nSwapFree:  10 kB\n";
        according_to(&|path| {
            let in_groups = files
                .iter()
                .find(|(name, _)| Path::new("/sys/fs/cgroup").join(name) == path);
            let in_proc = [("/proc/meminfo", machine), ("/proc/self/cgroup", groups)];
            let in_proc = in_proc.iter().find(|(name, _)| Path::new(name) == path);
            in_groups.or(in_proc).map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn with_no_limit_it_is_what_the_machine_has() {
        assert_eq!(free("", &[]), Some(1_034_240));
        assert_eq!(
            free(
                "0::/\n",
                &[("memory.max", "max\n"), ("memory.swap.max", "max\n")]
            ),
            Some(1_034_240)
        );
        assert_eq!(
            free(
                "4:memory:/\n",
                &[("memory/memory.limit_in_bytes", NO_LIMIT)]
            ),
            Some(1_034_240)
        );
        assert_eq!(according_to(&|_| None), None);
    }

    #[test]
    fn a_container_of_version_1_is_shown_its_group_as_the_root() {
        let groups = "5:cpu,cpuacct:/docker/abc\n4:hugetlb,memory:/docker/abc\n0::/\n";
        let mut files = vec![
            ("memory/memory.limit_in_bytes", "5000\n"),
            (
                "memory/memory.stat",
                "rss 7\ntotal_cache 3000\ntotal_rss_huge 9\ntotal_rss 900\ntotal_shmem \
                 100\ntotal_swap 50\n",
            ),
        ];
        assert_eq!(free(groups, &files), Some(4000 + 10_240));
        files.push(("memory/memory.memsw.limit_in_bytes", "6000\n"));
        assert_eq!(free(groups, &files), Some(4950));
    }

    #[test]
    fn a_limit_of_version_1_counts_even_if_its_group_is_hidden() {
        let groups = "4:memory:/pod/container\n";
        let mut files = [
            ("memory/memory.limit_in_bytes", NO_LIMIT),
            (
                "memory/memory.stat",
                "hierarchical_memory_limit 5000\ntotal_rss 1000\n",
            ),
        ];
        assert_eq!(free(groups, &files), Some(4000 + 10_240));
        files[1].1 = "hierarchical_memory_limit 5000\nhierarchical_memsw_limit 6000\n\
            total_rss 1000\ntotal_swap 50\n";
        assert_eq!(free(groups, &files), Some(4950));
    }

    #[test]
    fn the_tightest_of_the_groups_above_the_process_counts() {
        let mut files = vec![
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.stat", "anon 100\n"),
            ("job/memory.max", "5000\n"),
            (
                "job/memory.stat",
                "anon_thp 9\nanon 900\nfile 3000\nshmem 100\n",
            ),
            ("job/memory.swap.max", "300\n"),
            ("job/memory.swap.current", "100\n"),
            ("other/memory.max", "1\n"),
        ];
        assert_eq!(free("0::/job/step\n", &files), Some(4200));
        files[0].1 = "50\n";
        assert_eq!(free("0::/job/step\n", &files), Some(200));
        let files = [
            ("memory/job/step/memory.limit_in_bytes", NO_LIMIT),
            ("memory/job/memory.limit_in_bytes", "5000\n"),
        ];
        assert_eq!(free("4:memory:/job/step\n", &files), Some(5000 + 10_240));
    }
}
