//! Sweeps: each kernel on shapes that cross its block sizes and its switches of algorithm.
//!
//! A kernel with private tiling has its sweep in its own `tests` module, and the others' are here.
//! The sizes come from the kernels' constants, so that the cases follow when those are tuned.

pub mod matmul;
mod movement;
mod rows;
pub mod windows;

use alloc::{boxed::Box, collections::BTreeMap, format, vec::Vec};
use core::{fmt::Debug, hint::black_box};

use crate::{
    Engine, Tensor,
    cpu::{Isa, Machine, machine::MIN_CYCLES_PER_THREAD},
    error::Result,
    testing::*,
};

/// Alone, an even split, and more threads than some cases have tasks.
const THREADS: [usize; 3] = [1, 2, 7];

/// Elements enough for even the cheapest kernel, a copy, to use all of those threads.
const FOR_ALL_THREADS: usize = 2 * MIN_CYCLES_PER_THREAD * THREADS[2];

/// Runs `check` on each of the `cases` for each set of instructions, at several thread counts. The
/// tensors that it returns must have the same bits at all of them.
pub fn sweep<Case: Debug>(
    cases: impl Fn(Isa, &mut Rng) -> Vec<Case>,
    check: impl Fn(&Case, &Engine, &mut Rng) -> Result<Vec<Tensor>>,
) {
    for isa in isas() {
        let all = cases(isa, &mut Rng::new(0));
        for (seed, case) in (0..).zip(&all).step_by(if is_slow() { 10 } else { 1 }) {
            let results = THREADS.map(|threads| {
                let name = format!("{case:?} on {isa:?} with {threads} threads");
                with_time_limit(&name, || {
                    let tensors = check(case, &guarded(isa, threads), &mut Rng::new(seed)).unwrap();
                    tensors
                        .iter()
                        .map(|tensor| tensor.to_bytes().unwrap())
                        .collect::<Vec<_>>()
                })
            });
            let is_same = results.iter().all(|result| *result == results[0]);
            assert!(
                is_same,
                "{case:?} on {isa:?} depends on the number of threads"
            );
        }
    }
}

/// Which ways a kernel's choices have gone.
#[derive(Default)]
pub struct Branches(BTreeMap<&'static str, [bool; 2]>);

impl Branches {
    pub fn note(&mut self, choice: &'static str, is_taken: bool) {
        self.0.entry(choice).or_default()[usize::from(is_taken)] = true;
    }
}

/// Checks that on each set of instructions, every choice that `visit` notes goes both ways among
/// the `cases`.
pub fn assert_covers<Case>(
    cases: impl Fn(Isa, &mut Rng) -> Vec<Case>,
    visit: impl Fn(&Case, &Machine, &mut Branches),
) {
    for isa in isas() {
        let mut branches = Branches::default();
        for threads in THREADS {
            let machine = Machine::new(isa, Some(Box::new(Spawning(threads))));
            for case in cases(isa, &mut Rng::new(0)) {
                visit(&case, &machine, &mut branches);
            }
        }
        assert!(!branches.0.is_empty(), "no choice was noted on {isa:?}");
        branches.0.retain(|_, ways| *ways != [true, true]);
        assert!(
            branches.0.is_empty(),
            "on {isa:?}, these are not both [skipped, taken]: {:?}",
            branches.0
        );
    }
}

/// The sizes on a threshold and on either side of it.
pub fn around(threshold: usize) -> [usize; 3] {
    [threshold - 1, threshold, threshold + 1]
}

#[test]
#[cfg_attr(
    not(debug_assertions),
    ignore = "of the optimised profiles, only `checked` has them"
)]
fn the_tests_have_overflow_checks() {
    let difference = std::panic::catch_unwind(|| black_box(0usize) - 1);
    assert!(
        difference.is_err(),
        "overflow checks are off: use `--profile checked` instead of `--release`"
    );
}
