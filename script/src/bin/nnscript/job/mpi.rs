//! A job's sums and messages, through the system's MPI. Its errors end the job, as MPI has it by
//! default.

use std::sync::{Mutex, MutexGuard, PoisonError};

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use nnscript::command::Mailbox;
use nnscript_core::{Ranks, Result};

use super::Job;

struct Mpi {
    /// Locked for each call, since MPI was promised one at a time. It is gone once the rank has
    /// left.
    state: Mutex<Option<State>>,
    rank: usize,
    count: usize,
    rank_on_host: usize,
    ranks_on_cores: usize,
}

struct State {
    /// Dropping it waits for all the ranks.
    _universe: Universe,
    /// This rank's terms of a sum.
    terms: Vec<f32>,
}

fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

pub fn connect() -> Option<Box<dyn Job>> {
    let (universe, threading) = mpi::initialize_with_threading(mpi::Threading::Serialized)?;
    if threading < mpi::Threading::Serialized {
        crate::terminal::tell(
            "error: this MPI was built without MPI_THREAD_SERIALIZED, which nnscript needs",
        );
        world().abort(crate::EXIT_FAILED.into());
    }
    let host = world().split_shared(world().rank());
    let own = allowed_cores();
    let mut users = vec![0; own.len()];
    host.all_reduce_into(&own[..], &mut users[..], SystemOperation::sum());
    Some(Box::new(Mpi {
        rank: world().rank() as usize,
        count: world().size() as usize,
        rank_on_host: host.rank() as usize,
        ranks_on_cores: own
            .iter()
            .zip(users)
            .map(|(own, users)| own * users)
            .fold(1, u32::max) as usize,
        state: Mutex::new(Some(State {
            _universe: universe,
            terms: Vec::new(),
        })),
    }))
}

/// For each core, 1 if this process may run on it.
#[cfg(target_os = "linux")]
fn allowed_cores() -> Vec<u32> {
    // SAFETY: zeros are an empty set, the call is told its size, and each core is within it.
    unsafe {
        let mut set = std::mem::zeroed();
        let is_known = libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0;
        (0..libc::CPU_SETSIZE as usize)
            .map(|core| (!is_known || libc::CPU_ISSET(core, &set)).into())
            .collect()
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cores() -> Vec<u32> {
    vec![1]
}

impl Mpi {
    fn turn(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ranks for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let mut turn = self.turn();
        let State { terms, .. } = turn
            .as_mut()
            .expect("no script runs after its rank has left");
        terms.clear();
        terms.extend_from_slice(values);
        world().all_reduce_into(&terms[..], values, SystemOperation::sum());
        Ok(())
    }
}

impl Mailbox for Mpi {
    fn send(&self, rank: usize, message: &[u8]) -> Result<()> {
        let _turn = self.turn();
        world().process_at_rank(rank as i32).send(message);
        Ok(())
    }

    fn receive(&self) -> Result<Option<(usize, Vec<u8>)>> {
        let _turn = self.turn();
        let sender = world()
            .any_process()
            .immediate_probe()
            .map(|status| status.source_rank());
        Ok(sender.map(|rank| (rank as usize, world().process_at_rank(rank).receive_vec().0)))
    }
}

impl Job for Mpi {
    fn rank_on_host(&self) -> usize {
        self.rank_on_host
    }

    fn ranks_on_cores(&self) -> usize {
        self.ranks_on_cores
    }

    fn finish(&self) {
        self.turn().take();
    }

    fn abort(&self, status: u8) -> ! {
        let _turn = self.turn();
        world().abort(status.into())
    }
}
