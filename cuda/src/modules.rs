//! The kernels that the driver has compiled, of which only so many are kept.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::panic::resume_unwind;
use std::ptr::{null_mut, without_provenance_mut};
use std::rc::Rc;
use std::{io, thread};

use cust::context::{Context, CurrentContext};
use cust::sys::{self, CUfunction, CUjit_option, CUmodule};
use nnscript_engine::{Error, Result};

use crate::driver::Outcome;
use crate::ptx::Kernel;

/// Beyond this many, the older half go, except for those that a graph still uses.
const MAX_MODULES: usize = 256;
const LOG_BYTES: usize = 2048;

/// A module with one kernel. Its context must be current when it is dropped, and the kernel must not be running.
pub struct Module {
    handle: CUmodule,
    pub function: CUfunction,
    pub argument_bytes: usize,
}

// SAFETY: the driver's handles belong to a context, and any thread on which that is current may use them.
unsafe impl Send for Module {}

impl Module {
    fn load(kernel: &Kernel) -> Result<Self> {
        let source = kernel.source();
        let [text, name] = [&*source.module(), kernel.name()]
            .map(|text| CString::new(text).expect("PTX has no NUL"));
        let mut log = [0u8; LOG_BYTES];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
        let mut handle = null_mut();
        // SAFETY: the text ends in a NUL, and each option has its value, of which the log has the size given.
        let loaded = unsafe {
            sys::cuModuleLoadDataEx(
                &mut handle,
                text.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        loaded
            .checked()
            .map_err(|error| match CStr::from_bytes_until_nul(&log) {
                Ok(log) if !log.is_empty() => Error::new(
                    error.kind(),
                    format!("{}: {}", error.message(), log.to_string_lossy().trim()),
                ),
                _ => error,
            })?;
        let mut module = Self {
            handle,
            function: null_mut(),
            argument_bytes: source.argument_bytes,
        };
        // SAFETY: the module has just been loaded, and the name ends in a NUL.
        unsafe { sys::cuModuleGetFunction(&mut module.function, handle, name.as_ptr()) }
            .checked()?;
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle. A GPU that has failed has nothing left to unload.
        unsafe { sys::cuModuleUnload(self.handle) };
    }
}

#[derive(Default)]
pub struct Modules {
    /// Each with the time of its last use.
    loaded: HashMap<Kernel, (Rc<Module>, u64)>,
    uses: u64,
}

impl Modules {
    /// The module of each kernel. Those that are new are compiled side by side, so that a model's first step waits
    /// less. `context` must be current, and `wait` is called before any module is unloaded.
    pub fn get(
        &mut self,
        kernels: &[&Kernel],
        context: &Context,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Rc<Module>>> {
        self.uses += 1;
        let mut missing = Vec::new();
        for &kernel in kernels {
            match self.loaded.get_mut(kernel) {
                Some((_, used)) => *used = self.uses,
                None if missing.contains(&kernel) => {}
                None => missing.push(kernel),
            }
        }
        if !missing.is_empty() && self.loaded.len() + missing.len() > MAX_MODULES {
            wait()?;
            let mut times = Vec::from_iter(self.loaded.values().map(|&(_, used)| used));
            times.sort_unstable();
            let median = times.get(times.len() / 2).copied().unwrap_or(0);
            let is_in_use =
                |module: &Rc<Module>, used: u64| used == self.uses || Rc::strong_count(module) > 1;
            self.loaded
                .retain(|_, (module, used)| *used > median || is_in_use(module, *used));
        }
        for (&kernel, module) in missing.iter().zip(load_all(&missing, context)?) {
            self.loaded
                .insert(kernel.clone(), (Rc::new(module), self.uses));
        }
        Ok(kernels
            .iter()
            .map(|&kernel| Rc::clone(&self.loaded[kernel].0))
            .collect())
    }
}

fn load_all(kernels: &[&Kernel], context: &Context) -> Result<Vec<Module>> {
    let load = |kernels: &[&Kernel]| -> Result<Vec<Module>> {
        CurrentContext::set_current(context).checked()?;
        let named = |kernel: &&Kernel| {
            Module::load(kernel)
                .map_err(|error| error.within(format_args!("kernel {}", kernel.name())))
        };
        kernels.iter().map(named).collect()
    };
    match kernels.len() {
        0 => return Ok(Vec::new()),
        1 => return load(kernels),
        _ => {}
    }
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let shares = kernels.chunks(kernels.len().div_ceil(threads));
        let workers = Vec::from_iter(shares.map(|share| {
            (
                share,
                thread::Builder::new().spawn_scoped(scope, || load(share)),
            )
        }));
        // Every worker is joined before any error is passed on, so that all modules are dropped on this thread.
        let finish = |(share, worker): (_, io::Result<thread::ScopedJoinHandle<_>>)| match worker {
            Ok(worker) => worker.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => load(share),
        };
        let loaded = Vec::from_iter(workers.into_iter().map(finish));
        Ok(loaded
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect())
    })
}
