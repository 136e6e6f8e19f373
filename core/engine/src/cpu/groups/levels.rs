//! Choosing stages among consecutive short launches.
//!
//! Each launch goes to the earliest level at which it need not wait for another thread. It may share a level with a
//! launch that it depends on if one thread does both: they are cut into the same rows, or both are whole. A step of a
//! small network then has three levels, of which the last two have enough work to be stages:
//!
//! ```text
//! 0  scalars, such as the learning rate                                   on the calling thread
//! 1  gather, forward pass, loss, gradients of the activations             each thread has some of the samples
//! 2  gradients of the weights with their updates, metrics                 each thread has some of the weights
//! ```

use alloc::{collections::BTreeMap, vec, vec::Vec};

use super::slices::{Cut, Part};
use crate::{
    backend::{Dataflow, Work},
    cpu::{
        Machine,
        matmul::{panel, prefetch::L2_FLOATS},
        movement::index::ROW_MISS_CYCLES,
    },
    op::Op,
};

/// A launch with an operand this long is bound by memory, and its own kernel knows better how to divide it.
const MAX_OPERAND_LEN: usize = L2_FLOATS;

/// The most that a window's outputs may take, which limits how much larger stages can make an arena.
const MAX_WINDOW_BYTES: usize = 3 * L2_FLOATS * size_of::<f32>();

/// The most launches in a window.
const MAX_WINDOW_LEN: usize = 256;

/// Fewer rows than this would leave a matmul's tiles part empty.
const MIN_SLICE_ROWS: usize = 8;

/// A lane needs this many times the work that a thread does in one kernel, since much more passes between the caches.
const LANE_COST: usize = 2;

/// The estimated fixed cost of a launch.
const LAUNCH_CYCLES: usize = 400;

/// How the threads share a member of a stage.
pub(super) enum Role {
    /// Each lane has a slice.
    Sliced(Cut),
    /// This lane does all of it.
    Whole(usize),
}

/// A stage's lanes, each of which is one thread's work.
pub(super) struct Lanes {
    pub count: usize,
    pub roles: Vec<Role>,
    /// For each member, the earlier one that makes its second input.
    pub second_input_from: Vec<Option<usize>>,
}

pub(super) struct Level {
    pub members: Vec<usize>,
    /// `None` if they are better run one by one.
    pub lanes: Option<Lanes>,
}

struct Member {
    level: usize,
    cut: Option<Cut>,
    cycles: usize,
    is_matmul: bool,
    second_input_from: Option<usize>,
    /// An earlier member that has to be in the same lane, or itself. Following these ends at the first of a chain.
    tied_to: usize,
}

/// One member's use of some memory.
#[derive(Clone, Copy)]
struct Use {
    member: usize,
    part: Part,
    writes: bool,
}

/// Consecutive short launches.
pub(super) struct Window<'a> {
    machine: &'a Machine,
    members: Vec<Member>,
    /// For each memory, its last write and the reads since.
    uses: BTreeMap<usize, Vec<Use>>,
    /// The level after the last launch that could meet a bad index.
    after_faults: usize,
}

/// A quick test that spares a tiny model the search.
pub(super) fn may_stage(machine: &Machine, launches: &[Dataflow]) -> bool {
    let matmuls = launches.iter().filter(|launch| is_matmul(launch.work));
    let cycles = matmuls.filter_map(|launch| cycles_if_short(machine, launch.work));
    machine.workers(cycles.sum::<usize>() / LANE_COST) > 1
}

impl<'a> Window<'a> {
    /// As many of `launches` as make a window, from the first on.
    pub fn new(machine: &'a Machine, launches: &[Dataflow]) -> Option<Self> {
        let mut window = Self {
            machine,
            members: Vec::new(),
            uses: BTreeMap::new(),
            after_faults: 0,
        };
        let mut bytes = 0;
        for launch in launches.iter().take(MAX_WINDOW_LEN) {
            let Some(cycles) = cycles_if_short(machine, launch.work) else {
                break;
            };
            if !launch.assigns {
                bytes += launch
                    .work
                    .output_specs()
                    .iter()
                    .map(|spec| spec.bytes())
                    .sum::<usize>();
            }
            if bytes > MAX_WINDOW_BYTES || !window.add(launch, cycles) {
                break;
            }
        }
        (!window.members.is_empty()).then_some(window)
    }

    /// The earlier uses that `launch` must follow, each with the part that the launch itself would use.
    fn conflicts(&self, launch: &Dataflow, cut: Option<&Cut>) -> impl Iterator<Item = (Use, Part)> {
        uses_of(launch, cut, self.members.len()).flat_map(|(memory, own)| {
            let earlier = self.uses.get(&memory).into_iter().flatten();
            earlier
                .filter(move |other| other.writes || own.writes)
                .map(move |&other| (other, own.part))
        })
    }

    fn level_for(&self, launch: &Dataflow, cut: Option<&Cut>) -> usize {
        let levels = self.conflicts(launch, cut).map(|(other, part)| {
            let member = &self.members[other.member];
            let is_same_thread = match (cut, &member.cut) {
                (None, None) => true,
                (Some(cut), Some(others)) => {
                    cut.rows == others.rows && part == Part::Rows && other.part == Part::Rows
                }
                _ => false,
            };
            member.level + usize::from(!is_same_thread)
        });
        // Slices leave the first level to the scalars that all of them may read.
        let mut earliest = usize::from(cut.is_some());
        if launch.assigns {
            // A bad index or label stops the step before it changes a weight.
            earliest = earliest.max(self.after_faults);
        }
        levels.fold(earliest, usize::max)
    }

    /// `None` if `launch` is best left whole.
    fn cut_for(&self, launch: &Dataflow, cycles: usize) -> Option<Cut> {
        let latest = self
            .conflicts(launch, None)
            .map(|(other, _)| &self.members[other.member])
            .max_by_key(|member| (member.level, member.cut.is_some()));
        let like_latest =
            latest.and_then(|member| Cut::new(launch.work, member.cut.as_ref()?.rows));
        let is_sooner =
            |cut: &Cut| self.level_for(launch, Some(cut)) < self.level_for(launch, None);
        if like_latest.as_ref().is_some_and(is_sooner) {
            return like_latest;
        }
        self.own_cut(launch.work, cycles).or(like_latest)
    }

    /// The cut by its own rows, for work that is worth slicing even if it follows no slices.
    fn own_cut(&self, work: &Work, cycles: usize) -> Option<Cut> {
        let call = work.call()?;
        let rows = *call.outputs[0].shape.first()?;
        let starts_chain = matches!(call.op, Op::MatMul(_) | Op::Take(_) | Op::RowsAt(_));
        let is_worth_it = starts_chain || self.machine.workers(cycles) > 1;
        Cut::new(work, rows).filter(|_| is_worth_it && rows >= 2 * MIN_SLICE_ROWS)
    }

    /// Refuses a launch that would have more threads on its own.
    fn add(&mut self, launch: &Dataflow, cycles: usize) -> bool {
        let cut = self.cut_for(launch, cycles);
        if self.machine.workers(cycles) > cut.as_ref().map_or(1, |cut| cut.rows / MIN_SLICE_ROWS) {
            return false;
        }
        let index = self.members.len();
        let level = self.level_for(launch, cut.as_ref());
        let followed = Vec::from_iter(self.conflicts(launch, None).map(|(other, _)| other.member));
        let second_input = launch
            .inputs
            .get(1)
            .and_then(|memory| self.uses.get(memory));
        let second_input_from =
            second_input.and_then(|uses| uses[0].writes.then_some(uses[0].member));
        for (memory, own) in uses_of(launch, cut.as_ref(), index) {
            let uses = self.uses.entry(memory).or_default();
            if own.writes {
                uses.clear();
            }
            uses.push(own);
        }
        if checks_indices(launch.work) {
            self.after_faults = self.after_faults.max(level + 1);
        }
        self.members.push(Member {
            level,
            cut,
            cycles,
            is_matmul: is_matmul(launch.work),
            second_input_from,
            tied_to: index,
        });
        for other in followed {
            if self.members[other].level == level {
                let [a, b] = [index, other].map(|member| self.first_of_chain(member));
                self.members[a.max(b)].tied_to = a.min(b);
            }
        }
        true
    }

    fn first_of_chain(&self, mut member: usize) -> usize {
        while self.members[member].tied_to != member {
            member = self.members[member].tied_to;
        }
        member
    }

    /// In the order that they run. Without a stage among them, the launches keep the order that they came in.
    pub fn levels(&self) -> Vec<Level> {
        let mut by_level = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            by_level.resize(by_level.len().max(member.level + 1), Vec::new());
            by_level[member.level].push(index);
        }
        let levels = Vec::from_iter(by_level.into_iter().map(|members| Level {
            lanes: self.lanes(&members),
            members,
        }));
        if levels.iter().any(|level| level.lanes.is_some()) {
            return levels;
        }
        vec![Level {
            members: (0..self.members.len()).collect(),
            lanes: None,
        }]
    }

    fn lanes(&self, indices: &[usize]) -> Option<Lanes> {
        let members = || indices.iter().map(|&index| &self.members[index]);
        let sliced_matmuls = || members().filter(|member| member.is_matmul && member.cut.is_some());
        let heaviest = sliced_matmuls().max_by_key(|member| member.cycles)?;
        let count = self
            .machine
            .workers(sliced_matmuls().map(|member| member.cycles).sum::<usize>() / LANE_COST)
            .min(heaviest.cut.as_ref()?.rows / MIN_SLICE_ROWS);
        // A matmul on its own may do better to divide its columns.
        if count < 2 || sliced_matmuls().count() < 2 {
            return None;
        }

        let mut chain_cycles = vec![0; self.members.len()];
        for &index in indices {
            chain_cycles[self.first_of_chain(index)] += self.members[index].cycles;
        }
        let mut loads = vec![0; count];
        let mut lane_of_chain = vec![None; self.members.len()];
        let role = |&index: &usize| {
            if let Some(cut) = &self.members[index].cut {
                return Role::Sliced(cut.clone());
            }
            let chain = self.first_of_chain(index);
            Role::Whole(*lane_of_chain[chain].get_or_insert_with(|| {
                let idlest = (0..count).min_by_key(|&lane| loads[lane]).unwrap_or(0);
                loads[idlest] += chain_cycles[chain];
                idlest
            }))
        };
        Some(Lanes {
            count,
            roles: indices.iter().map(role).collect(),
            second_input_from: members()
                .map(|member| indices.binary_search(&member.second_input_from?).ok())
                .collect(),
        })
    }
}

/// The memory of each operand, and how it is used. Writes come last.
fn uses_of(
    launch: &Dataflow,
    cut: Option<&Cut>,
    member: usize,
) -> impl Iterator<Item = (usize, Use)> {
    let reads = launch
        .inputs
        .iter()
        .enumerate()
        .map(move |(input, &memory)| {
            let part = cut.map_or(Part::All, |cut| cut.inputs[input]);
            (
                memory,
                Use {
                    member,
                    part,
                    writes: false,
                },
            )
        });
    let part = cut.map_or(Part::All, |_| Part::Rows);
    let writes = launch.outputs.iter().map(move |&memory| {
        (
            memory,
            Use {
                member,
                part,
                writes: true,
            },
        )
    });
    reads.chain(writes)
}

fn is_matmul(work: &Work) -> bool {
    work.call()
        .is_some_and(|call| matches!(call.op, Op::MatMul(_)))
}

fn checks_indices(work: &Work) -> bool {
    work.call().is_some_and(|call| match &call.op {
        Op::Take(_) | Op::RowsAt(_) | Op::OneHot(_) => true,
        Op::CrossEntropy(op) => op.sparse,
        _ => false,
    })
}

/// About how long `work` takes on one thread, if it may be in a stage.
fn cycles_if_short(machine: &Machine, work: &Work) -> Option<usize> {
    let is_short = |len: usize| (1..MAX_OPERAND_LEN).contains(&len);
    let of_fusion = match work.fusion() {
        Some(fusion) if !is_short(fusion.len) => return None,
        Some(fusion) => fusion.len * fusion.terms.len() / 16,
        None => 0,
    };
    let Some(call) = work.call() else {
        return Some(LAUNCH_CYCLES + of_fusion);
    };
    // Only some rows are read of the table that these gather from.
    let tables = usize::from(matches!(call.op, Op::Take(_) | Op::RowsAt(_)));
    let mut operands = call.inputs.iter().skip(tables).chain(&call.outputs);
    if !operands.all(|spec| is_short(spec.shape.size())) {
        return None;
    }
    let results = call.outputs[0].shape.size();
    let of_call = match &call.op {
        Op::MatMul(op) => {
            let (_, depth, columns) = op.matrix(&call.inputs, 1);
            results / columns * columns.div_ceil(panel::width(machine.isa)) * depth
        }
        Op::Take(_) => call.inputs[1].shape.size() * ROW_MISS_CYCLES + results,
        Op::Softmax(_) | Op::CrossEntropy(_) => 4 * call.inputs[0].shape.size(),
        Op::Reduce(_) => call.inputs[0].shape.size() / 4,
        Op::RowsAt(_) | Op::OneHot(_) | Op::Slice(_) | Op::Random(_) => results / 2,
        _ => return None,
    };
    Some(LAUNCH_CYCLES + of_call + of_fusion)
}
