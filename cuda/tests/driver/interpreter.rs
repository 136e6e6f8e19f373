//! The PTX interpreter finds the mistakes that it is there for. Each ends the process, so each has its own.

use std::ffi::c_void;
use std::process::Command;
use std::ptr::null_mut;

use cust::sys::{self, CUjit_option};

use super::*;

/// Each is the body of a kernel of 64 threads, with what the interpreter says of it.
const MISTAKES: [(&str, &str); 7] = [
    (
        "ld.global.u32 %r1, [%rd0+252]; st.shared.u32 [%r2], %r1; bar.sync 0; ld.shared.u32 %r1, [tile];",
        "",
    ),
    (
        "ld.global.u32 %r1, [%rd0+256];",
        "touched memory that is not its own",
    ),
    (
        "ld.global.v2.u32 {%r1, %r2}, [%rd0+4];",
        "broke an alignment",
    ),
    ("st.shared.u32 [%r2+4], %r0;", "broke a bound"),
    (
        "st.shared.u32 [%r2], %r0; ld.shared.u32 %r1, [tile];",
        "races for shared memory",
    ),
    (
        "setp.lt.u32 %p, %r0, 32; @%p ret; bar.sync 0;",
        "is not at the barrier",
    ),
    (
        "setp.lt.u32 %p, %r0, 5; @%p ret; bar.sync 0;",
        "waits for lanes of its warp",
    ),
];

fn launch(body: &str) {
    let _driver = StandIn::with_memory(MB);
    let _engine = open();
    let text = CString::new(format!(
        ".version 8.0\n.target sm_50\n.visible .entry mistaken(.param .align 8 .b8 mistaken_param_0[8])
        .maxntid 64, 1, 1 {{
            .reg .pred %p; .reg .b32 %r<3>; .reg .b64 %rd<1>; .shared .align 4 .b8 tile[256];
            ld.param.u64 %rd0, [mistaken_param_0]; mov.u32 %r0, %tid.x; mad.lo.u32 %r2, %r0, 4, tile;
            {body} ret;
        }}"
    ));
    let mut options = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let mut module = null_mut();
    let mut function = null_mut();
    let mut stream = null_mut();
    let mut memory = 0;
    // SAFETY: each handle is written before it is used, and the stand-in ends the process rather than follow a
    // bad address.
    unsafe {
        sys::cuModuleLoadDataEx(
            &mut module,
            text.unwrap().as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            [null_mut(); 2].as_mut_ptr(),
        );
        sys::cuModuleGetFunction(&mut function, module, c"mistaken".as_ptr());
        sys::cuStreamCreateWithPriority(&mut stream, 0, 0);
        sys::cuMemAlloc_v2(&mut memory, 256);
        let mut arguments = [(&raw mut memory).cast::<c_void>()];
        sys::cuLaunchKernel(
            function,
            1,
            1,
            1,
            64,
            1,
            1,
            0,
            stream,
            arguments.as_mut_ptr(),
            null_mut(),
        );
        sys::cuStreamSynchronize(stream);
    }
}

#[test]
fn it_catches_stray_accesses_races_and_missed_barriers() {
    if let Ok(body) = std::env::var("NNSCRIPT_TEST_KERNEL") {
        return launch(&body);
    }
    for (body, complaint) in MISTAKES {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let outcome = child
            .arg("it_catches")
            .env("NNSCRIPT_TEST_KERNEL", body)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&outcome.stderr);
        assert!(
            outcome.status.success() == complaint.is_empty() && said.contains(complaint),
            "{body}: {said}"
        );
    }
}
