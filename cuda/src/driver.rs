//! The driver's functions, and its errors as ours.
//!
//! cust expects to be linked with the driver. Each function that it calls is defined here instead
//! and forwards to the library, which is loaded on first use, so a program starts where there is
//! none.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::sync::LazyLock;

use cust::error::CudaResult;
use cust::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUfunction,
    CUgraph, CUgraphExec, CUgraphNode, CUjit_option, CUmodule, CUresult, CUstream,
};
use libloading::Library;
use nnscript_engine::{Error, ErrorKind, Result};

const LIBRARY_NAME: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

// SAFETY: loading runs the driver's initialisers, which any program that is linked with it runs
// too.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new(LIBRARY_NAME) }.ok());

thread_local! {
    /// The last call that failed and its code, of which cust keeps neither.
    static FAILURE: Cell<(&'static str, c_uint)> = const { Cell::new(("", 0)) };
}

/// # Safety
/// `T` is the type of the driver's function with this name.
unsafe fn find<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the caller guarantees that `T` is the function's type, and the library is never
    // unloaded.
    unsafe { LIBRARY.as_ref()?.get::<T>(name) }
        .ok()
        .map(|function| *function)
}

/// `CUresult` is an enum of the codes that CUDA 11.4 had, and may hold no other.
fn result(name: &'static str, code: c_uint) -> CUresult {
    if code != 0 {
        FAILURE.set((name, code));
    }
    match code {
        0..=8
        | 34
        | 100..=102
        | 200..=202
        | 205..=224
        | 300..=304
        | 400
        | 401
        | 500
        | 600
        | 700..=705
        | 708..=720
        | 800..=809
        | 900..=910 => {
            // SAFETY: these are all variants.
            unsafe { std::mem::transmute::<c_uint, CUresult>(code) }
        }
        _ => CUresult::CUDA_ERROR_UNKNOWN,
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {$(
        // The signature is that of cust's binding, which was generated from cuda.h.
        const _: unsafe extern "C" fn($($type),*) -> CUresult = cust::sys::$name;

        /// # Safety
        /// The arguments must be valid for the driver's function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: the signature is checked above.
                unsafe { find(stringify!($name)) }
            });
            let missing = CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND as c_uint;
            // SAFETY: the caller meets this driver function's requirements, and the arguments are
            // passed on unchanged.
            let code = FUNCTION.map_or(missing, |function| unsafe { function($($argument),*) });
            result(stringify!($name), code)
        }
    )+};
}

forward! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorString(code: CUresult, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamSynchronize(stream: CUstream);
    cuStreamDestroy_v2(stream: CUstream);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemFreeHost(address: *mut c_void);
    cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, bytes: usize);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option,
        values: *mut *mut c_void
    );
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuGraphCreate(graph: *mut CUgraph, flags: c_uint);
    cuGraphAddKernelNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong);
    cuGraphExecKernelNodeSetParams(
        executable: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);
}

/// Windows's linkers want every function that cust's code names, even in the parts that are never
/// reached.
macro_rules! never_called {
    ($($name:ident)+) => {$(
        #[cfg(any(windows, test))]
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> CUresult {
            CUresult::CUDA_ERROR_NOT_SUPPORTED
        }
    )+};
}

never_called! {
    cuArray3DCreate_v2 cuArray3DGetDescriptor_v2 cuArrayDestroy cuCtxCreate_v2 cuCtxDestroy_v2
    cuCtxGetApiVersion cuCtxGetCacheConfig cuCtxGetCurrent cuCtxGetDevice cuCtxGetFlags
    cuCtxGetLimit cuCtxGetSharedMemConfig cuCtxGetStreamPriorityRange cuCtxPopCurrent_v2
    cuCtxSetCacheConfig cuCtxSetLimit cuCtxSetSharedMemConfig cuCtxSynchronize
    cuDestroyExternalMemory cuDevicePrimaryCtxReset_v2 cuDevicePrimaryCtxSetFlags_v2
    cuDeviceTotalMem_v2 cuEventCreate cuEventDestroy_v2 cuEventElapsedTime cuEventQuery
    cuEventRecord cuEventSynchronize cuFuncGetAttribute cuFuncSetCacheConfig
    cuFuncSetSharedMemConfig cuImportExternalMemory cuLinkComplete cuLinkCreate_v2 cuLinkDestroy
    cuModuleLoadData cuOccupancyAvailableDynamicSMemPerBlock
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxPotentialBlockSize cuStreamGetFlags
    cuStreamGetPriority cuStreamWaitEvent cuSurfObjectCreate cuSurfObjectDestroy
    cuSurfObjectGetResourceDesc cuTexObjectCreate cuTexObjectDestroy cuTexObjectGetResourceDesc
}

/// Fails if there is no driver to forward to.
pub fn require() -> Result<()> {
    if LIBRARY.is_some() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Device,
        format!("there is no NVIDIA driver: {LIBRARY_NAME} cannot be loaded"),
    )
    .with_help("install the driver, version 525 or newer; no CUDA toolkit is needed"))
}

/// The outcome of the call of the driver that was just made.
pub trait Outcome<T> {
    /// An error names the call, and has the driver's own words and code.
    fn checked(self) -> Result<T>;
}

impl<T> Outcome<T> for CudaResult<T> {
    fn checked(self) -> Result<T> {
        self.map_err(|_| last_failure())
    }
}

impl Outcome<()> for CUresult {
    fn checked(self) -> Result<()> {
        if self == Self::CUDA_SUCCESS {
            Ok(())
        } else {
            Err(last_failure())
        }
    }
}

fn last_failure() -> Error {
    let (call, code) = FAILURE.get();
    let mut text = std::ptr::null();
    // SAFETY: that is its signature, for codes of any age. It gives a static string, or leaves
    // null.
    let words = unsafe {
        if let Some(describe) =
            find::<unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint>("cuGetErrorString")
        {
            describe(code, &mut text);
        }
        if text.is_null() {
            "unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy()
        }
    };
    let message = format!("{words} (CUDA error {code} from {call})");
    if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_uint {
        return Error::new(ErrorKind::OutOfMemory, message).with_help(
            "the driver needs some of the GPU's memory too: let go of what is no longer needed",
        );
    }
    Error::new(ErrorKind::Device, message)
}
