//! One piece of work, ready to be launched on any memory.

use std::rc::Rc;

use nnscript_engine::backend::{Address, Kernel, Work};
use nnscript_engine::{Result, Spec};

use crate::gpu::Gpu;
use crate::kernels::Job;
use crate::launch::{Bound, Launch, Place};

pub struct Prepared {
    gpu: Rc<Gpu>,
    /// Work that is too large is refused when it is to run, so that it can still be planned.
    job: Result<Job>,
    input_bytes: Vec<usize>,
    output_bytes: Vec<usize>,
}

impl Prepared {
    pub fn new(gpu: Rc<Gpu>, work: &Work) -> Self {
        let (call, fusion) = match work {
            Work::Op(call) => (Some(call), None),
            Work::Elementwise(fusion) => (None, Some(fusion)),
            Work::WithEpilogue(call, fusion) => (Some(call), Some(fusion)),
        };
        let of_call = call.iter().flat_map(|call| call.inputs.iter().copied());
        let of_fusion = fusion
            .iter()
            .flat_map(|fusion| &fusion.inputs)
            .map(|load| load.spec);
        let output_bytes = match fusion {
            Some(fusion) => fusion
                .outputs
                .iter()
                .map(|store| fusion.len * store.dtype.size())
                .collect(),
            None => call
                .iter()
                .flat_map(|call| &call.outputs)
                .map(Spec::bytes)
                .collect(),
        };
        Self {
            job: Job::new(gpu.card, work),
            gpu,
            input_bytes: of_call.chain(of_fusion).map(|spec| spec.bytes()).collect(),
            output_bytes,
        }
    }

    fn bind(
        &self,
        launch: &Launch,
        inputs: &[Address],
        outputs: &[Address],
        scratch: Address,
    ) -> Bound {
        let mut bound = Bound {
            kernel: launch.kernel.clone(),
            blocks: launch.blocks,
            threads: launch.threads,
            shared_bytes: launch.shared_bytes,
            argument: launch.arguments.bytes.clone(),
            may_fault: false,
            is_small: launch.is_small(),
            reads: Vec::new(),
            writes: Vec::new(),
        };
        bound.argument.resize(launch.arguments.size(), 0);
        let range = |start: Address, bytes: usize| start as u64..start as u64 + bytes as u64;
        let fault_record = self.gpu.fault_record();
        for &(at, pointer) in &launch.arguments.pointers {
            let (memory, accesses) = match pointer.place {
                Place::Null => continue,
                Place::Input(index) => (
                    range(inputs[index], self.input_bytes[index]),
                    &mut bound.reads,
                ),
                Place::Output(index) => (
                    range(outputs[index], self.output_bytes[index]),
                    &mut bound.writes,
                ),
                Place::Scratch => (range(scratch, self.scratch_bytes()), &mut bound.writes),
                Place::Fault => (fault_record.clone(), &mut bound.writes),
                // Only plans halt: an operation on its own must never leave its result unwritten.
                Place::Halted if self.gpu.collected.borrow().is_none() => {
                    (fault_record.end..fault_record.end, &mut bound.reads)
                }
                Place::Halted => (fault_record.clone(), &mut bound.reads),
            };
            bound.argument[at..at + 8]
                .copy_from_slice(&(memory.start + pointer.bytes as u64).to_le_bytes());
            accesses.push(memory);
            bound.may_fault |= pointer.place == Place::Fault;
        }
        bound
    }
}

impl Kernel for Prepared {
    fn scratch_bytes(&self) -> usize {
        self.job.as_ref().map_or(0, |job| job.scratch_bytes)
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        let gpu = &self.gpu;
        let launches = self.job.as_ref().map_err(Clone::clone)?.launches.iter();
        let bound =
            Vec::from_iter(launches.map(|launch| self.bind(launch, inputs, outputs, scratch)));
        if let Some(collected) = gpu.collected.borrow_mut().as_mut() {
            collected.extend(bound);
            return Ok(());
        }
        let may_fault = bound.iter().any(|launch| launch.may_fault);
        for ready in gpu.load(bound)? {
            // SAFETY: the caller guarantees that the addresses hold the tensors of this job. Their memory is reused
            // only in the stream's order.
            unsafe { gpu.launch(&ready) }?;
        }
        // On its own, an operation fails where it is called.
        if may_fault { gpu.finish() } else { Ok(()) }
    }
}
