//! The memory that a `fit`, `evaluate` or `predict` needs, worked out before it runs.
//!
//! If it does not fit, the plans are recorded again to recompute activations (gradient
//! checkpointing). If that is not enough, the error gives the largest batch size that would fit.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};

use super::Runner;
use crate::{
    Engine, Error, Plan, Result, Variable, budget,
    ext::{Bytes, VariableExt},
    nn::Model,
    train::bytes::saturating_sum,
};

/// The bytes that a model and a fit of it hold at their peak, beside the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights, trainable or not, and any constants in the model's operations.
    pub weights: usize,
    /// The optimizer's state.
    pub optimizer: usize,
    /// The rest: a step's temporaries, the shuffled order, running totals and callbacks' copies.
    pub workspace: usize,
    /// The sum of the three.
    pub total: usize,
}

impl Footprint {
    /// For `plans`, which need `temporary` bytes beside their variables.
    pub(crate) fn of(
        plans: &[&Plan],
        weights: &[Variable],
        optimizer: &[Variable],
        temporary: usize,
    ) -> Self {
        let used = || plans.iter().copied().flat_map(budget::variables);
        let is_used: BTreeSet<usize> = used().map(|(variable, _)| variable.identity()).collect();
        let mut counted = BTreeSet::new();
        let mut add_up = |variables: &mut dyn Iterator<Item = &Variable>| {
            let held = variables.filter(|variable| {
                is_used.contains(&variable.identity()) || !budget::needs_memory(variable, false)
            });
            saturating_sum(
                held.filter(|variable| counted.insert(variable.identity()))
                    .map(|variable| variable.spec().bytes()),
            )
        };
        // Each variable counts once, in the first of these groups that has it.
        let weights = add_up(&mut weights.iter());
        let optimizer = add_up(&mut optimizer.iter());
        let others = add_up(&mut used().map(|(variable, _)| variable));

        let weights = weights.saturating_add(budget::constant_bytes(plans.iter().copied()));
        let workspace = others.saturating_add(temporary);
        Self {
            weights,
            optimizer,
            workspace,
            total: saturating_sum([weights, optimizer, workspace]),
        }
    }

    /// The error for work that has yet to allocate `needed` bytes, with what is free and what
    /// bounds that.
    pub(crate) fn out_of_memory(
        self,
        engine: &Engine,
        what: &str,
        needed: usize,
        (free, bound): (usize, &str),
    ) -> Error {
        let held = match self.total.saturating_sub(needed) {
            0 => String::new(),
            held => format!(", of which it has {}", Bytes(held)),
        };
        error!(
            OutOfMemory,
            "out of memory: {what} needs {}{held}, but {} is free {bound}\n\
             weights {}, optimizer state {}, workspace {}{}",
            Bytes(self.total),
            Bytes(free),
            Bytes(self.weights),
            Bytes(self.optimizer),
            Bytes(self.workspace),
            budget::largest_holders(engine)
        )
    }
}

/// What running `plans` would allocate for their variables.
pub(crate) fn missing_bytes(plans: &[&Plan]) -> usize {
    let mut counted = BTreeSet::new();
    // A variable that shares its buffer with a tensor is copied on write, so it counts too.
    let missing =
        plans
            .iter()
            .copied()
            .flat_map(budget::variables)
            .filter(|(variable, changes)| {
                budget::needs_memory(variable, *changes) && counted.insert(variable.identity())
            });
    saturating_sum(missing.map(|(variable, _)| variable.spec().bytes()))
}

/// The warning that a workspace has been brought down from `wanted` to `taken` bytes.
pub(crate) fn recompute_notice(wanted: usize, bound: &str, taken: usize) -> String {
    format!(
        "a step's workspace of {} does not fit {bound}, so it recomputes activations and takes {}; \
         the results are the same, and training is slower",
        Bytes(wanted),
        Bytes(taken)
    )
}

/// The memory needs of one `fit`, `evaluate` or `predict`, whose runners share an arena.
pub(crate) struct MemoryBudget<'a, 'b> {
    pub model: &'a Model,
    pub runners: Vec<&'a mut Runner<'b>>,
    /// What it will allocate beside its plans: results, and callbacks' copies.
    pub reserved: usize,
    /// The bytes of the arena that it already holds.
    pub arena: usize,
}

/// The bytes that are free and needed, when the plans do not fit without recomputation.
pub(crate) struct Shortage {
    free: usize,
    /// What limits the free bytes, such as "on the device".
    bound: String,
    /// The bytes still to be allocated, apart from the arena.
    fixed: usize,
    arena: usize,
}

impl Shortage {
    fn room_for_arena(&self) -> usize {
        self.free.saturating_sub(self.fixed)
    }
}

impl MemoryBudget<'_, '_> {
    /// Checks that everything fits, and then allocates the variables. Returns a warning if the
    /// plans have to recompute activations.
    pub fn make_room(&mut self) -> Result<Option<String>> {
        let shortage = self.recompute_if_needed()?;
        if let Some(shortage) = &shortage
            && self.arena_bytes() > shortage.room_for_arena()
        {
            return Err(self.out_of_memory(shortage));
        }
        // Initializers run before the arena is allocated, so their temporaries never set the peak.
        self.plans().try_for_each(budget::make_variables)?;
        let shortage = shortage.filter(|_| self.plans().any(budget::recomputes));
        Ok(shortage.map(|Shortage { bound, arena, .. }| {
            recompute_notice(arena, &bound, self.arena_bytes())
        }))
    }

    pub fn arena_bytes(&self) -> usize {
        self.runners
            .iter()
            .map(|runner| runner.workspace_bytes())
            .max()
            .unwrap_or(0)
    }

    /// Returns the shortage if the plans do not fit as they are. Where recomputing activations
    /// makes a plan fit, that plan is replaced.
    pub fn recompute_if_needed(&mut self) -> Result<Option<Shortage>> {
        let fixed = missing_bytes(&Vec::from_iter(self.plans())).saturating_add(self.extra_bytes());
        let arena = self.arena_bytes();
        let wanted = fixed.saturating_add(arena.saturating_sub(self.arena));
        let Some((free, bound)) = budget::room_below(self.model.engine(), wanted) else {
            return Ok(None);
        };
        let shortage = Shortage {
            free: free + self.arena,
            bound,
            fixed,
            arena,
        };
        if fixed < shortage.free {
            for runner in &mut self.runners {
                runner.shrink_to(shortage.room_for_arena())?;
            }
        }
        Ok(Some(shortage))
    }

    fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.runners.iter().flat_map(|runner| runner.plans())
    }

    /// What it will allocate that is neither a variable nor the arena.
    fn extra_bytes(&self) -> usize {
        saturating_sum(
            self.runners
                .iter()
                .map(|runner| runner.feed.allocated_bytes())
                .chain([self.reserved]),
        )
    }

    pub fn footprint(&self) -> Footprint {
        let compiled = self.model.compiled();
        let optimizers = compiled
            .iter()
            .flat_map(|compiled| compiled.optimizers.borrow().clone());
        Footprint::of(
            &Vec::from_iter(self.plans()),
            &self.model.weights_and_constants(),
            &Vec::from_iter(optimizers.flat_map(|optimizer| optimizer.state())),
            self.extra_bytes().saturating_add(self.arena_bytes()),
        )
    }

    fn out_of_memory(&self, shortage: &Shortage) -> Error {
        let purpose = self.runners[0].feed.purpose.name();
        let batch = self.runners[0].batch_size();
        let needed = shortage.fixed.saturating_add(self.arena_bytes());
        let help = match self.largest_batch(shortage.room_for_arena()) {
            0 => "not even a batch of one would fit: use a smaller model, let go of what is no \
                  longer needed, or allow more memory"
                .into(),
            size => format!("the largest batch that would fit is {size}"),
        };
        let what = format!("{purpose} in batches of {batch}");
        self.footprint()
            .out_of_memory(
                self.model.engine(),
                &what,
                needed,
                (shortage.free, &shortage.bound),
            )
            .with_help(help)
    }

    /// The largest batch size whose arena fits in `room` bytes. The arena grows with the batch, so
    /// a binary search finds it.
    fn largest_batch(&self, room: usize) -> usize {
        let mut fits = 0;
        let mut too_large = self
            .runners
            .iter()
            .map(|runner| runner.batch_size())
            .max()
            .unwrap_or(1);
        while room > 0 && too_large - fits > 1 {
            let size = fits.midpoint(too_large);
            if self
                .runners
                .iter()
                .all(|runner| runner.would_fit(size, room))
            {
                fits = size;
            } else {
                too_large = size;
            }
        }
        fits
    }
}
