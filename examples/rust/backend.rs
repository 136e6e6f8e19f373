//! A back end of the host's own. It multiplies matrices itself, as it might with an accelerator or
//! a BLAS, and leaves the rest to the CPU's.

use std::{cell::Cell, rc::Rc, slice};

use nnscript_core::{Result, prelude::*};
use nnscript_engine::{
    backend::{Address, Backend, Kernel, OpCall, Work},
    host,
    op::{MatMul, Op},
};

struct OwnMatMul<B> {
    cpu: B,
    launches: Rc<Cell<usize>>,
}

// SAFETY: all memory comes from the CPU's back end, and so is the host's, which `Naive` can use.
unsafe impl<B: Backend> Backend for OwnMatMul<B> {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        self.cpu.allocate(bytes)
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        // SAFETY: `allocate` took this address from the same back end.
        unsafe { self.cpu.free(address, bytes) }
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: `to` is that back end's memory, with room for `from`.
        unsafe { self.cpu.upload(from, to) }
    }

    unsafe fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: `from` is that back end's memory, and as long as `to`.
        unsafe { self.cpu.download(from, to) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are that back end's memory, and apart.
        unsafe { self.cpu.copy(from, to, bytes) }
    }

    fn prepare(&self, work: &Work) -> Box<dyn Kernel> {
        if let Work::Op(OpCall {
            op: Op::MatMul(MatMul {
                transposed: [false, false],
            }),
            inputs,
            outputs,
            ..
        }) = work
            && let (&[rows, depth], &[_, columns]) = (&*inputs[0].shape, &*inputs[1].shape)
            && inputs
                .iter()
                .chain(outputs)
                .all(|spec| spec.dtype == DType::F32 && spec.bytes() > 0)
        {
            return Box::new(Naive {
                rows,
                depth,
                columns,
                launches: self.launches.clone(),
            });
        }
        self.cpu.prepare(work)
    }
}

struct Naive {
    rows: usize,
    depth: usize,
    columns: usize,
    launches: Rc<Cell<usize>>,
}

impl Kernel for Naive {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], _: Address) -> Result<()> {
        let Self {
            rows,
            depth,
            columns,
            ..
        } = *self;
        // SAFETY: the first input is an aligned `float32` matrix of this size, which nothing writes
        // now.
        let a = unsafe { slice::from_raw_parts(inputs[0].cast::<f32>(), rows * depth) };
        // SAFETY: so is the second.
        let b = unsafe { slice::from_raw_parts(inputs[1].cast::<f32>(), depth * columns) };
        for row in 0..rows {
            for column in 0..columns {
                let sum = (0..depth)
                    .map(|k| a[row * depth + k] * b[k * columns + column])
                    .sum();
                // SAFETY: the output has `rows * columns` elements, and overlaps neither input.
                unsafe {
                    outputs[0]
                        .cast::<f32>()
                        .add(row * columns + column)
                        .write(sum)
                };
            }
        }
        self.launches.set(self.launches.get() + 1);
        Ok(())
    }
}

fn main() -> Result<()> {
    let launches = Rc::new(Cell::new(0));
    let engine = host::engine(OwnMatMul {
        cpu: host::cpu_backend(),
        launches: launches.clone(),
    });

    let x = engine
        .linspace(-1.0, 1.0, 128, DType::F32)?
        .reshape([64, 2])?;
    let y = x.matmul(&engine.tensor([2, 1], &[2.0, -1.0])?)?;
    let model = Model::sequential(&engine, [2]).add(Dense::new(1)).build()?;
    model.compile(Sgd::new().learning_rate(0.2), Loss::MeanSquaredError, [])?;
    model.fit(&x, &y, Fit::epochs(30))?;

    let error = model.apply(&x)?.sub(y)?.abs()?.max()?.item()?;
    println!(
        "the worst error is {error:.4}, after {} matmuls of our own",
        launches.get()
    );
    assert!(error < 0.05 && launches.get() >= 2);
    Ok(())
}

#[test]
fn it_runs() -> Result<()> {
    main()
}
