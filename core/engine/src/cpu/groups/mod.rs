//! Launches that run as one kernel. There are two kinds, at opposite ends of the range of sizes.
//!
//! - The two gradients of a dense layer whose weights exceed the cache share one pass over those weights
//!   ([`BothGradients`]).
//! - Short launches are gathered into stages, in which the threads meet only at the end. [`levels`] chooses the
//!   stages, [`slices`] cuts their launches by rows, and [`stage`] runs them, with [`lookahead`].

mod levels;
mod lookahead;
mod slices;
mod stage;
#[cfg(test)]
mod tests;

use alloc::{boxed::Box, rc::Rc, vec::Vec};

use levels::{Level, Window};
use stage::Stage;

use super::{CpuKernel, Machine, Routine, matmul::BothGradients};
use crate::backend::{Dataflow, Group, Grouping, Work};

pub(super) fn group(machine: &Rc<Machine>, launches: &[Dataflow]) -> Grouping {
    let mut grouping = Grouping {
        order: Vec::with_capacity(launches.len()),
        groups: Vec::new(),
    };
    let may_stage = levels::may_stage(machine, launches);
    while grouping.order.len() < launches.len() {
        let next = grouping.order.len();
        let rest = &launches[next..];
        if let [first, second, ..] = rest
            && BothGradients::suits(machine.isa, first, second)
        {
            let prepare = |machine: &Machine, works: &[&Work]| {
                BothGradients::new(machine, works[0], works[1])
            };
            add_group(&mut grouping, machine, next..next + 2, true, prepare);
            continue;
        }
        let Some(window) = may_stage.then(|| Window::new(machine, rest)).flatten() else {
            grouping.order.push(next);
            continue;
        };
        for Level { members, lanes } in window.levels() {
            let members = members.into_iter().map(|member| next + member);
            if let Some(lanes) = lanes {
                let prepare =
                    move |machine: &Machine, works: &[&Work]| Stage::new(machine, works, &lanes);
                add_group(&mut grouping, machine, members, false, prepare);
            } else {
                grouping.order.extend(members);
            }
        }
    }
    grouping
}

fn add_group<R: Routine + 'static>(
    grouping: &mut Grouping,
    machine: &Rc<Machine>,
    members: impl Iterator<Item = usize>,
    flushes_denormals: bool,
    prepare: impl FnOnce(&Machine, &[&Work]) -> R + 'static,
) {
    let first = grouping.order.len();
    grouping.order.extend(members);
    let machine = machine.clone();
    grouping.groups.push(Group {
        members: first..grouping.order.len(),
        prepare: Box::new(move |works| {
            let routine = Box::new(prepare(&machine, works));
            CpuKernel::boxed(machine, routine, flushes_denormals)
        }),
    });
}
