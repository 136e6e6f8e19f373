//! Being one rank of a job that `mpirun` or `srun` has started.

#[cfg(feature = "mpi")]
mod mpi;

use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use nnscript::command::Mailbox;
use nnscript_core::{Engine, Ranks};

use crate::terminal::tell;

/// Where launchers say how many processes they started: Open MPI's, MVAPICH's, MPICH's and its
/// kin's, and Slurm's.
const SIZE_VARIABLES: [&str; 4] = [
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
];
/// Most errors strike every rank. The others leave rank 0 this long to report it, so that it is
/// shown once.
const HEAD_START: Duration = Duration::from_secs(2);

static JOB: OnceLock<Box<dyn Job>> = OnceLock::new();

pub trait Job: Ranks + Mailbox + Send {
    /// This rank's number among those on its host.
    fn rank_on_host(&self) -> usize;

    /// The most ranks, this one included, that may run on any of its cores.
    fn ranks_on_cores(&self) -> usize;

    /// Leaves the job, as every rank must.
    fn finish(&self);

    /// Ends every rank.
    fn abort(&self, status: u8) -> !;
}

/// The job that this process is one of several ranks of.
pub fn current() -> Option<&'static dyn Job> {
    JOB.get().map(|job| &**job)
}

/// Whether this process speaks for the job, as rank 0 does.
pub fn is_first() -> bool {
    current().is_none_or(|job| job.rank() == 0)
}

/// Joins the job, if a launcher has started several copies of the command.
pub fn join() -> Result<(), String> {
    let size = |name| Some((name, std::env::var(name).ok()?.parse::<usize>().ok()?));
    let Some((variable, size @ 2..)) = SIZE_VARIABLES.into_iter().find_map(size) else {
        return Ok(());
    };
    let refusal = |why: &str, help: &str| {
        format!(
            "this is one of {size} processes that were started together, but {why}, so each would \
             do all the work\n\
             help: {help}; for separate runs on purpose, unset {variable}"
        )
    };
    match connect() {
        Some(job) if job.count() == size => drop(JOB.set(job)),
        Some(job) => {
            let why = format!("MPI has joined only {}", job.count());
            job.finish();
            return Err(refusal(
                &why,
                "use the mpirun of the MPI that nnscript was built with, or srun --mpi=pmix",
            ));
        }
        None => {
            return Err(refusal(
                "this nnscript was built without MPI",
                "build or install it with --features mpi",
            ));
        }
    }
    Ok(())
}

#[cfg(feature = "mpi")]
use self::mpi::connect;

#[cfg(not(feature = "mpi"))]
fn connect() -> Option<Box<dyn Job>> {
    None
}

/// Has `engine` share its fits with the other ranks.
pub fn enlist(engine: &Engine) {
    struct Member(&'static dyn Job);
    impl Ranks for Member {
        fn rank(&self) -> usize {
            self.0.rank()
        }

        fn count(&self) -> usize {
            self.0.count()
        }

        fn sum(&self, values: &mut [f32]) -> nnscript_core::Result<()> {
            self.0.sum(values)
        }
    }
    engine.set_ranks(current().map(|job| std::rc::Rc::new(Member(job)) as _));
}

/// Shows a failure. In a job it then ends every rank, since the others may be waiting for this one.
pub fn fail(status: u8, report: impl std::fmt::Display) -> ExitCode {
    match current().map(|job| job.rank()) {
        None | Some(0) => tell(report),
        Some(rank) => {
            std::thread::sleep(HEAD_START + Duration::from_millis(200) * rank.ilog2());
            tell(format_args!("on rank {rank}, {report}"));
        }
    }
    current().map_or(status.into(), |job| job.abort(status))
}

/// Waits for any other ranks to end their scripts too, and leaves the job.
pub fn leave(engine: &Engine) -> nnscript_core::Result<()> {
    nnscript_engine::parallel::barrier(engine, "the end of the script", &[], false)?;
    current().inspect(|job| job.finish());
    Ok(())
}

/// The number of this rank's GPU, where the first on its host takes `first`.
pub fn gpu_index(first: usize) -> usize {
    // A scheduler that gives each rank a GPU of its own shows it no other.
    let sees_one = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| !list.contains(','));
    first.saturating_add(
        current()
            .filter(|_| !sees_one)
            .map_or(0, |job| job.rank_on_host()),
    )
}

/// This rank's share of the cores that it may use, if it is in a job.
pub fn threads() -> Option<usize> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    current().map(|job| (cores / job.ranks_on_cores()).max(1))
}
