//! From a plan's launches, in order, to the nodes of a graph: what each must wait for, and which are merged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::launch::Bound;
use crate::ptx::{Kernel, merged};

pub struct Node {
    /// The launches that it stands for. Those of one chain run in turn, and the chains side by side.
    chains: Vec<Vec<usize>>,
    /// The earlier nodes that must have ended.
    pub after: BTreeSet<usize>,
}

impl Node {
    /// Its one launch, given those that it was scheduled from, or the same ones on other memory.
    pub fn launch(&self, launches: &[Bound]) -> Bound {
        let members = || self.chains.iter().flatten().map(|&index| &launches[index]);
        let first = &launches[self.chains[0][0]];
        if members().count() == 1 {
            return first.clone();
        }
        let mut kernels: Vec<Kernel> = Vec::new();
        let mut stage = |&index: &usize| {
            let launch = &launches[index];
            let known = kernels.iter().position(|kernel| *kernel == launch.kernel);
            merged::Stage {
                kernel: known.unwrap_or_else(|| {
                    kernels.push(launch.kernel.clone());
                    kernels.len() - 1
                }),
                blocks: launch.blocks,
                argument: &launch.argument,
            }
        };
        let chains = Vec::from_iter(
            self.chains
                .iter()
                .map(|chain| Vec::from_iter(chain.iter().map(&mut stage))),
        );
        let argument = merged::argument(&chains);
        Bound {
            kernel: Kernel::Merged(kernels, argument.len()),
            blocks: chains.len() as u32,
            argument,
            may_fault: members().any(|launch| launch.may_fault),
            ..first.clone()
        }
    }
}

/// Small launches are put off until a large one needs them, and those that it needs are merged. The rest, such as
/// metrics, stay off the path that the step waits for.
pub fn schedule(launches: &[Bound]) -> Vec<Node> {
    let needs = dependencies(launches);
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut waiting: Vec<usize> = Vec::new();
    for (index, launch) in launches.iter().enumerate() {
        if launch.is_small {
            let sizes = waiting
                .iter()
                .chain([&index])
                .map(|&index| launches[index].argument.len());
            if !merged::can_hold(sizes) {
                groups.push(std::mem::take(&mut waiting));
            }
            waiting.push(index);
            continue;
        }
        let mut needed = needs[index].clone();
        for &earlier in waiting.iter().rev() {
            if needed.contains(&earlier) {
                needed.extend(&needs[earlier]);
            }
        }
        groups.push(
            waiting
                .extract_if(.., |earlier| needed.contains(earlier))
                .collect(),
        );
        groups.push(vec![index]);
    }
    groups.push(waiting);
    groups.retain(|group| !group.is_empty());

    let mut node_of = vec![0; launches.len()];
    let to_node = |(node, group): (usize, Vec<usize>)| {
        let mut chains: Vec<Vec<usize>> = Vec::new();
        let mut after = BTreeSet::new();
        for index in group {
            node_of[index] = node;
            after.extend(
                needs[index]
                    .iter()
                    .map(|&earlier| node_of[earlier])
                    .filter(|&other| other != node),
            );
            let is_needed =
                |chain: &mut Vec<usize>| chain.iter().any(|earlier| needs[index].contains(earlier));
            let joined = chains
                .extract_if(.., is_needed)
                .flatten()
                .chain([index])
                .collect();
            chains.push(joined);
        }
        Node { chains, after }
    };
    groups.into_iter().enumerate().map(to_node).collect()
}

/// What has been done to some memory: its last write, and the reads since.
#[derive(Clone, Default)]
struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// For each launch, the earlier ones that write what it uses, or that read what it writes.
fn dependencies(launches: &[Bound]) -> Vec<BTreeSet<usize>> {
    // Each entry holds from its address up to the next one's.
    let mut memory = BTreeMap::from([(0, History::default())]);
    let mut all = Vec::new();
    for (index, launch) in launches.iter().enumerate() {
        let mut needs = BTreeSet::new();
        for range in &launch.reads {
            for history in split(&mut memory, range) {
                needs.extend(history.writer);
                history.readers.push(index);
            }
        }
        for range in &launch.writes {
            for history in split(&mut memory, range) {
                needs.extend(history.writer.replace(index));
                needs.extend(history.readers.drain(..));
            }
        }
        needs.remove(&index);
        all.push(needs);
    }
    all
}

/// The entries that cover just `range`, once there is one at each of its ends.
fn split<'a>(
    memory: &'a mut BTreeMap<u64, History>,
    range: &Range<u64>,
) -> impl Iterator<Item = &'a mut History> {
    for end in [range.start, range.end] {
        if let Some((_, around)) = memory
            .range(..=end)
            .next_back()
            .filter(|&(&start, _)| start < end)
        {
            memory.insert(end, around.clone());
        }
    }
    memory.range_mut(range.clone()).map(|(_, history)| history)
}
