//! One GPU as an engine holds it: a context, a stream, the kernels loaded so far, and the record in
//! which kernels report faults.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cust::context::{Context, CurrentContext};
use cust::device::{Device, DeviceAttribute};
use cust::memory::{DevicePointer, cuda_free, cuda_malloc, mem_get_info, memcpy_htod};
use cust::module::Module;
use cust::stream::{Stream, StreamFlags};
use cust::sys::{self, CUfunction};
use cust::{CudaApiVersion, CudaFlags};
use nnscript_engine::backend::{Address, Fault};
use nnscript_engine::{Error, ErrorKind, Result};

use crate::driver::{self, Outcome};
use crate::kernels::{Card, FaultKind};
use crate::launch::{Launch, MAX_ARGUMENT_BYTES, Place};
use crate::ptx;

/// The kernels' `Fault`, as its kind, value, length and count, and then a word that stays zero.
type FaultRecord = [u64; 5];

pub struct Gpu {
    pub card: Card,
    pub capacity: usize,
    fault_record: DevicePointer<FaultRecord>,
    /// Whether work may still be running, and whether any since the last look could have met a
    /// fault.
    is_busy: Cell<bool>,
    may_have_faulted: Cell<bool>,
    /// `Some` while a plan's launches are being recorded for a graph instead of run.
    pub collected: RefCell<Option<Vec<BoundLaunch>>>,
    /// The size of each piece of the host's memory that is pinned, by its address.
    pub pinned: RefCell<HashMap<usize, usize>>,
    // These three are dropped in this order.
    kernels: RefCell<HashMap<String, LoadedKernel>>,
    pub stream: Stream,
    context: Context,
}

struct LoadedKernel {
    function: CUfunction,
    argument_bytes: usize,
    _module: Module,
}

/// A launch with its function and its addresses filled in.
#[derive(PartialEq)]
pub struct BoundLaunch {
    function: CUfunction,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    arguments: Vec<u8>,
    pub may_fault: bool,
}

impl BoundLaunch {
    /// Calls `body` with the driver's description of it, which is valid until that returns.
    pub fn with_node_params<T>(&self, body: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let mut whole = [0u8; MAX_ARGUMENT_BYTES];
        whole[..self.arguments.len()].copy_from_slice(&self.arguments);
        let mut arguments = [whole.as_mut_ptr().cast::<c_void>()];
        body(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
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
            fault_record: unsafe { cuda_malloc(1) }.checked()?,
            is_busy: Cell::default(),
            may_have_faulted: Cell::default(),
            collected: RefCell::default(),
            pinned: RefCell::default(),
            kernels: RefCell::default(),
            stream,
            context,
        };
        gpu.clear_fault_record()?;
        Ok((gpu, name))
    }

    /// Makes this GPU the thread's current one, which another engine may have changed.
    pub fn enter(&self) -> Result<()> {
        CurrentContext::set_current(&self.context).checked()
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
            self.stream.synchronize().checked()?;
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
        let mut fault_record = FaultRecord::default();
        // SAFETY: both are a `FaultRecord`.
        unsafe {
            sys::cuMemcpyDtoH_v2(
                fault_record.as_mut_ptr().cast(),
                self.fault_record.as_raw(),
                size_of::<FaultRecord>(),
            )
        }
        .checked()?;
        let value = f64::from_bits(fault_record[1]);
        let len = fault_record[2] as usize;
        let count = fault_record[3] as usize;
        let fault = match FaultKind::ALL
            .into_iter()
            .find(|&kind| kind as u64 == fault_record[0])
        {
            None => return Ok(()),
            Some(FaultKind::Index) => Fault::Index { value, len },
            Some(FaultKind::Id) => Fault::Id { value, len },
            Some(FaultKind::Label) => Fault::Label { value, len },
            Some(FaultKind::Rows) => Fault::Rows {
                first: value as usize,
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
        // SAFETY: both are a `FaultRecord`.
        unsafe {
            memcpy_htod(
                self.fault_record.as_raw(),
                FaultRecord::default().as_ptr().cast(),
                size_of::<FaultRecord>(),
            )
        }
        .checked()
    }

    /// Loads the kernel of `launch` if need be, and fills in its addresses.
    pub fn bind(
        &self,
        launch: &Launch,
        inputs: &[Address],
        outputs: &[Address],
        scratch: Address,
    ) -> Result<BoundLaunch> {
        let mut kernels = self.kernels.borrow_mut();
        let name = &launch.kernel;
        if !kernels.contains_key(name) {
            kernels.insert(
                name.clone(),
                self.load(name)
                    .map_err(|error| error.within(format_args!("kernel {name}")))?,
            );
        }
        let LoadedKernel {
            function,
            argument_bytes,
            ..
        } = kernels[name];
        assert_eq!(
            launch.arguments.size(),
            argument_bytes,
            "the arguments of {name} are not those of its PTX"
        );

        let mut arguments = launch.arguments.bytes.clone();
        let mut may_fault = false;
        for &(at, pointer) in &launch.arguments.pointers {
            may_fault |= pointer.place == Place::Fault;
            let base = match pointer.place {
                Place::Null => 0,
                Place::Input(index) => inputs[index] as u64,
                Place::Output(index) => outputs[index] as u64,
                Place::Scratch => scratch as u64,
                // Only plans halt: an operation on its own must never leave its result unwritten.
                Place::Halted if self.collected.borrow().is_none() => {
                    self.fault_record.as_raw() + size_of::<FaultRecord>() as u64 - 8
                }
                Place::Fault | Place::Halted => self.fault_record.as_raw(),
            };
            arguments[at..at + 8].copy_from_slice(&(base + pointer.bytes as u64).to_le_bytes());
        }
        let Launch {
            blocks,
            threads,
            shared_bytes,
            ..
        } = *launch;
        Ok(BoundLaunch {
            function,
            blocks,
            threads,
            shared_bytes,
            arguments,
            may_fault,
        })
    }

    fn load(&self, name: &str) -> Result<LoadedKernel> {
        let ptx::Extract {
            text,
            argument_bytes,
        } = ptx::extract(name).ok_or_else(|| unusable("it has no PTX".into()))?;
        self.enter()?;
        let module = Module::from_ptx(text, &[]).checked()?;
        let function = module.get_function(name).checked()?.to_raw();
        Ok(LoadedKernel {
            function,
            argument_bytes,
            _module: module,
        })
    }

    /// # Safety
    /// The addresses in `bound` must hold what the kernel expects until the stream has been waited
    /// for.
    pub unsafe fn launch(&self, bound: &BoundLaunch) -> Result<()> {
        self.start(bound.may_fault)?;
        let BoundLaunch {
            function,
            blocks,
            threads,
            shared_bytes,
            ..
        } = *bound;
        // SAFETY: the caller guarantees the addresses, and `bind` checked the size of the
        // arguments, which the driver copies before it returns.
        let result = bound.with_node_params(|launch| unsafe {
            let stream = self.stream.as_inner();
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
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
        let _ = unsafe { cuda_free(self.fault_record) };
    }
}
