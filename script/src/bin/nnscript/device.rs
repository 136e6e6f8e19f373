//! The `--device` option: which device a script runs on.

use nnscript::ThreadPool;
use nnscript_core::{Engine, Result};

use crate::job;
use crate::terminal::tell;

#[derive(Clone, Copy, Default)]
pub enum Device {
    #[default]
    Cpu,
    Cuda(usize),
    /// The first GPU if it works, and otherwise the CPU.
    Auto,
}

impl Device {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "cpu" => Some(Self::Cpu),
            "auto" => Some(Self::Auto),
            "cuda" => Some(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda),
        }
        .ok_or("write cpu, cuda, auto, or cuda:N for the GPU numbered N from 0")
    }

    /// An engine on this device. `threads` is for the CPU, and `auto` says what it chose unless
    /// `quiet`.
    pub fn open(self, threads: Option<usize>, quiet: bool) -> Result<Engine> {
        let cpu = || {
            Engine::cpu_with_threads(threads.map_or_else(ThreadPool::all_cores, ThreadPool::new))
        };
        let (engine, choice) = match self {
            Self::Cpu => return Ok(cpu()),
            Self::Cuda(index) => return gpu(job::gpu_index(index)).map(|(engine, _)| engine),
            Self::Auto => match gpu(job::gpu_index(0)) {
                Ok((engine, name)) => (
                    engine,
                    format!("cuda:{} ({})", job::gpu_index(0), name.escape_debug()),
                ),
                Err(error) => (cpu(), format!("cpu ({})", error.message())),
            },
        };
        if !quiet {
            tell(format_args!("device: {choice}"));
        }
        Ok(engine)
    }
}

#[cfg(feature = "cuda")]
fn gpu(index: usize) -> Result<(Engine, String)> {
    nnscript_cuda::open(index).map(|gpu| (gpu.engine, gpu.name))
}

#[cfg(not(feature = "cuda"))]
fn gpu(index: usize) -> Result<(Engine, String)> {
    let message =
        format!("cannot use cuda:{index}: this nnscript was built without the cuda feature");
    Err(
        nnscript_core::Error::new(nnscript_core::ErrorKind::Device, message)
            .with_help("build or install it with --features cuda, which needs no CUDA toolkit"),
    )
}
