//! Max pooling and depthwise convolution.

use nnscript_engine::backend::OpCall;
use nnscript_engine::op;
use nnscript_engine::{Result, Shape, Window};

use super::fused::Program;
use super::{Job, THREADS, WARP, group_size};
use crate::launch::{Arguments, Divisor, Place, Pointer};

/// The blocks that keep one multiprocessor busy.
const BUSY_BLOCKS: usize = 4;

/// The fewest positions that a thread sums for a depthwise kernel's gradient.
const MIN_POSITIONS_PER_THREAD: usize = 8;

/// The kernels' `WindowArgs`, whose operands are the first input and input `second`.
fn arguments(
    window: &Window,
    images: &Shape,
    call: &OpCall,
    second: usize,
    output: Pointer,
) -> Arguments {
    let mut arguments = fields![Place::Input(0), Place::Input(second), output];
    for slide in op::Slide::both(window, images) {
        let divisors = fields![
            Divisor(slide.len),
            Divisor(slide.positions),
            Divisor(slide.stride)
        ];
        arguments.push(fields![
            divisors,
            slide.taps as u32,
            slide.dilation as u32,
            slide.overhang as u32
        ]);
    }
    let len = call.outputs[0].shape.size() as u32;
    let dtype = call.outputs[0].dtype;
    fields![
        arguments,
        Divisor(images[3]),
        len,
        call.inputs[0].dtype,
        call.inputs[second].dtype,
        dtype
    ]
}

impl Job {
    pub(super) fn max_pool(
        &mut self,
        window: &Window,
        call: &OpCall,
        backward: bool,
    ) -> Result<()> {
        let (kernel, second) = if backward {
            ("max_pool_gradient", 2)
        } else {
            ("max_pool", 0)
        };
        let arguments = arguments(
            window,
            &call.inputs[0].shape,
            call,
            second,
            Place::Output(0).plus(0),
        );
        self.for_each(kernel, call.outputs[0].shape.size(), arguments)
    }

    pub(super) fn depthwise(&mut self, op: &op::Depthwise, call: &OpCall) -> Result<()> {
        let made = call.outputs[0].shape;
        let into = |output| arguments(&op.window, &op.images.shape(), call, 1, output);
        if op.makes != op::DepthwisePart::Kernel {
            let kernel = if op.makes == op::DepthwisePart::Images {
                "depthwise_input_gradient"
            } else {
                "depthwise"
            };
            return self.for_each(kernel, made.size(), into(Place::Output(0).plus(0)));
        }
        let [positions, channels, _] = call.inputs[1].shape.around(3..4);
        let width = group_size(channels, WARP);
        let blocks = made[0] * made[1] * channels.div_ceil(width);
        let count = (BUSY_BLOCKS * self.card.multiprocessors / blocks)
            .min(positions * width / (MIN_POSITIONS_PER_THREAD * THREADS))
            .max(1);
        let parts = self.reserve::<f32>(count * made.size());
        let arguments = fields![
            into(parts),
            fields![
                Divisor(channels.div_ceil(width)),
                Divisor(made[1]),
                Divisor(made[0])
            ],
            fields![
                positions as u32,
                positions.div_ceil(count) as u32,
                width as u32
            ],
        ];
        self.launch(
            "depthwise_kernel_gradient",
            blocks * count,
            THREADS,
            0,
            arguments,
        )?;
        self.sum_parts(
            parts,
            count,
            made.size(),
            &Program::writing(Place::Output(0).plus(0), made.size()),
        )
    }
}
