//! One GPU as an engine holds it: a context, a stream, the kernels loaded so far, and the record in
//! which kernels report faults.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;

use cust::context::{Context, CurrentContext};
use cust::device::{Device, DeviceAttribute};
use cust::memory::{DevicePointer, cuda_free, cuda_malloc, mem_get_info, memcpy_htod};
use cust::stream::{Stream, StreamFlags};
use cust::sys;
use cust::{CudaApiVersion, CudaFlags};
use nnscript_engine::backend::Fault;
use nnscript_engine::{Error, ErrorKind, Result};

use crate::driver::{self, Outcome};
use crate::kernels::{Card, FaultKind};
use crate::launch::{Bound, MAX_ARGUMENT_BYTES};
use crate::modules::{Module, Modules};

/// The kernels' `Fault`.
#[derive(Default)]
#[repr(C)]
struct FaultRecord {
    kind: u32,
    _is_closed: u32,
    value: u64,
    len: u64,
    count: u64,
    _owner: u64,
}

pub struct Gpu {
    pub card: Card,
    pub capacity: usize,
    /// Two in a row. The second stays clear, for the kernels that are never to halt.
    fault_records: DevicePointer<u8>,
    /// Why it can no longer be used, once that is so.
    failure: RefCell<Option<Error>>,
    /// Whether work may still be running, and whether any since the last look could have met a
    /// fault.
    is_busy: Cell<bool>,
    may_have_faulted: Cell<bool>,
    /// `Some` while a plan's launches are being recorded for a graph instead of run.
    pub collected: RefCell<Option<Vec<Bound>>>,
    // These three are dropped in this order.
    modules: RefCell<Modules>,
    pub stream: Stream,
    context: Context,
}

/// A launch whose kernel has been compiled.
pub struct Ready {
    module: Rc<Module>,
    pub launch: Bound,
}

impl Ready {
    /// Calls `body` with the driver's description of it, which is valid until that returns.
    pub fn with_node_params<T>(&self, body: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let launch = &self.launch;
        let mut whole = [0u8; MAX_ARGUMENT_BYTES];
        whole[..launch.argument.len()].copy_from_slice(&launch.argument);
        let mut arguments = [whole.as_mut_ptr().cast::<c_void>()];
        body(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.module.function,
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            kernelParams: arguments.as_mut_ptr(),
            extra: null_mut(),
        })
    }
}

fn unusable(reason: String) -> Error {
    Error::new(ErrorKind::Device, reason)
}

impl Gpu {
    /// The GPU with this number, and its name.
    pub fn open(index: usize) -> Result<(Self, String)> {
        driver::require()?;
        cust::init(CudaFlags::empty()).checked()?;
        let version = CudaApiVersion::get().checked()?;
        if version.major() < 12 {
            let reason = format!(
                "the driver is for CUDA {}.{}, and 12.0 is needed",
                version.major(),
                version.minor()
            );
            return Err(
                unusable(reason).with_help("update the NVIDIA driver to version 525 or newer")
            );
        }
        let count = Device::num_devices().checked()?;
        if index >= count as usize {
            return Err(unusable(format!(
                "the driver sees {count} GPU(s), which are numbered from 0"
            )));
        }
        let device = Device::get_device(index as u32).checked()?;
        let name = device.name().checked()?;
        let attribute = |which| device.get_attribute(which).checked();
        let generation = attribute(DeviceAttribute::ComputeCapabilityMajor)?;
        if generation < 5 || attribute(DeviceAttribute::UnifiedAddressing)? == 0 {
            return Err(unusable(format!(
                "{name:?} is too old: compute capability 5.0 and unified addressing are needed"
            )));
        }
        let multiprocessors = attribute(DeviceAttribute::MultiprocessorCount)?.max(1) as usize;

        let context = Context::new(device).checked()?;
        let stream = Stream::new(StreamFlags::DEFAULT, None).checked()?;
        let gpu = Self {
            card: Card {
                multiprocessors,
                has_tensor_cores: generation >= 8,
            },
            capacity: mem_get_info().checked()?.1,
            // SAFETY: it is cleared before any kernel reads it, and freed with the rest.
            fault_records: unsafe { cuda_malloc(2 * size_of::<FaultRecord>()) }.checked()?,
            failure: RefCell::default(),
            is_busy: Cell::default(),
            may_have_faulted: Cell::default(),
            collected: RefCell::default(),
            modules: RefCell::default(),
            stream,
            context,
        };
        gpu.clear_fault_record()?;
        Ok((gpu, name))
    }

    /// Makes this GPU the thread's current one, which another engine may have changed.
    pub fn enter(&self) -> Result<()> {
        let entered = CurrentContext::set_current(&self.context).checked();
        self.failure.borrow().clone().map_or(entered, Err)
    }

    /// Notes an error that is not a lack of memory. It is then the error of every later call, as the driver's own are
    /// after a kernel has crashed.
    pub fn fail(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::OutOfMemory {
            return error;
        }
        let described = || {
            let help = "it cannot be used again until the program is restarted";
            unusable(format!("the GPU has failed: {}", error.message())).with_help(help)
        };
        self.failure
            .borrow_mut()
            .get_or_insert_with(described)
            .clone()
    }

    /// Makes this GPU current, and notes that work is about to be put on the stream.
    pub fn start(&self, may_fault: bool) -> Result<()> {
        self.is_busy.set(true);
        self.may_have_faulted.update(|earlier| earlier || may_fault);
        self.enter()
    }

    /// Makes this GPU current, and waits for the stream.
    pub fn wait(&self) -> Result<()> {
        self.enter()?;
        if self.is_busy.get() {
            self.stream
                .synchronize()
                .checked()
                .map_err(|error| self.fail(error))?;
            self.is_busy.set(false);
        }
        Ok(())
    }

    /// Waits, and reports and forgets any fault.
    pub fn finish(&self) -> Result<()> {
        self.wait()?;
        if !self.may_have_faulted.replace(false) {
            return Ok(());
        }
        let mut record = FaultRecord::default();
        // SAFETY: both are a `FaultRecord`.
        unsafe {
            sys::cuMemcpyDtoH_v2(
                (&raw mut record).cast(),
                self.fault_records.as_raw(),
                size_of::<FaultRecord>(),
            )
        }
        .checked()?;
        let len = record.len as usize;
        let count = record.count as usize;
        // For a bad index, the count says whether it is an integer.
        let value = match count {
            0 => f32::from_bits(record.value as u32).into(),
            _ => f64::from(record.value as i32),
        };
        let fault = match FaultKind::ALL
            .into_iter()
            .find(|&kind| kind as u32 == record.kind)
        {
            None => return Ok(()),
            Some(FaultKind::Index) => Fault::Index { value, len },
            Some(FaultKind::Id) => Fault::Id { value, len },
            Some(FaultKind::Label) => Fault::Label { value, len },
            Some(FaultKind::Rows) => Fault::Rows {
                first: record.value as usize,
                count,
                len,
            },
            Some(FaultKind::Sum) => Fault::Sum,
            Some(FaultKind::RunningSum) => Fault::RunningSum,
            Some(FaultKind::Arithmetic) => Fault::Arithmetic,
        };
        self.clear_fault_record()?;
        Err(fault.error())
    }

    fn clear_fault_record(&self) -> Result<()> {
        let zeros = [0u8; 2 * size_of::<FaultRecord>()];
        // SAFETY: that is the size of the two records.
        unsafe {
            memcpy_htod(
                self.fault_records.as_raw(),
                zeros.as_ptr().cast(),
                zeros.len(),
            )
        }
        .checked()
    }

    /// The record in which kernels report faults.
    pub fn fault_record(&self) -> Range<u64> {
        let start = self.fault_records.as_raw();
        start..start + size_of::<FaultRecord>() as u64
    }

    /// Compiles those of their kernels that have not been.
    pub fn load(&self, launches: Vec<Bound>) -> Result<Vec<Ready>> {
        self.enter()?;
        let kernels = Vec::from_iter(launches.iter().map(|launch| &launch.kernel));
        let modules = self
            .modules
            .borrow_mut()
            .get(&kernels, &self.context, || self.wait())?;
        let ready = |(launch, module): (Bound, Rc<Module>)| {
            assert!(
                launch.argument.len() == module.argument_bytes,
                "the arguments of {} are not those of its PTX",
                launch.kernel.name()
            );
            Ready { module, launch }
        };
        Ok(launches.into_iter().zip(modules).map(ready).collect())
    }

    /// # Safety
    /// The addresses in `ready` must hold what the kernel expects when the stream comes to it.
    pub unsafe fn launch(&self, ready: &Ready) -> Result<()> {
        self.start(ready.launch.may_fault)?;
        // SAFETY: the caller guarantees the addresses, and `load` checked the size of the
        // arguments, which the driver copies before it returns.
        let result = ready.with_node_params(|launch| unsafe {
            sys::cuLaunchKernel(
                launch.func,
                launch.gridDimX,
                1,
                1,
                launch.blockDimX,
                1,
                1,
                launch.sharedMemBytes,
                self.stream.as_inner(),
                launch.kernelParams,
                null_mut(),
            )
        });
        result.checked()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // A GPU that has failed has nothing left to wait for or to give back.
        let _ = self.wait();
        // SAFETY: no kernel is running, and none will.
        let _ = unsafe { cuda_free(self.fault_records) };
    }
}
