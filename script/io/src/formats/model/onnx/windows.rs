//! Convolution and pooling. ONNX has its channels first, and runtimes cancel the transposes between
//! layers.

use nnscript_core::{Padding, Result, Window};
use nnscript_engine::program::Node;

use super::depends_on_size;
use super::graph::{Graph, Wire};
use super::proto::Attribute;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sliding {
    Conv,
    ConvTranspose,
    Depthwise,
    MaxPool,
}

pub(super) fn translate(
    graph: &mut Graph,
    sliding: Sliding,
    window: &Window,
    node: &Node,
    inputs: &[Wire],
) -> Result<Wire> {
    let pair = |pair: [usize; 2]| pair.map(|number| number as i64);
    let mut options = vec![
        Attribute::list("kernel_shape", pair(window.size)),
        Attribute::list("strides", pair(window.strides)),
    ];
    let mut images = inputs[0].clone();
    let overhangs = overhangs(graph, sliding, window, node);
    options.push(match overhangs {
        Some(overhangs) => Attribute::list("pads", overhangs.map(|pad| pad.max(0))),
        None if window.dilation == [1, 1] && sliding != Sliding::ConvTranspose => {
            images = without_unreached_pixels(graph, window, node, images)?;
            Attribute::text("auto_pad", "SAME_UPPER")
        }
        None => {
            return Err(depends_on_size(
                "the padding of a convolution with both strides and dilation",
            ));
        }
    });
    options.push(Attribute::list("dilations", pair(window.dilation)));

    let x = graph.transpose(&images, &[0, 3, 1, 2]);
    let y = match sliding {
        Sliding::MaxPool => graph.with("MaxPool", &[&x], options),
        Sliding::Depthwise => {
            let channels = node.inputs[0]
                .sizes
                .get(3)
                .fixed()
                .ok_or_else(|| depends_on_size("its number of channels"))?;
            let kernel = graph.transpose(&inputs[1], &[2, 0, 1]);
            let kernel = graph.along("Unsqueeze", &kernel, &[1]);
            options.push(Attribute::int("group", channels));
            graph.with("Conv", &[&x, &kernel], options)
        }
        Sliding::Conv => {
            let kernel = graph.transpose(&inputs[1], &[3, 2, 0, 1]);
            graph.with("Conv", &[&x, &kernel], options)
        }
        Sliding::ConvTranspose => {
            let kernel = graph.transpose(&inputs[1], &[3, 2, 0, 1]);
            // The pixels that no window reaches.
            let [_, _, bottom, right] = overhangs.unwrap_or_default();
            options.push(Attribute::list(
                "output_padding",
                [bottom, right].map(|pad| (-pad).max(0)),
            ));
            graph.with("ConvTranspose", &[&x, &kernel], options)
        }
    };
    Ok(graph.transpose(&y, &[0, 2, 3, 1]))
}

/// With a stride above the window's size, the last window may end before the image does. Runtimes take
/// that for a negative padding and shift the windows, so those pixels are cut off first.
fn without_unreached_pixels(
    graph: &mut Graph,
    window: &Window,
    node: &Node,
    images: Wire,
) -> Result<Wire> {
    if (0..2).all(|axis| window.strides[axis] <= window.size[axis]) {
        return Ok(images);
    }
    let positions = &graph.program.values[node.outputs.start].ty.sizes;
    let reach =
        |axis: usize| (positions.get(1 + axis) - 1) * window.strides[axis] + window.size[axis];
    let starts = graph.ints(&[0, 0]);
    let stops = graph.sizes([reach(0), reach(1)])?;
    let axes = graph.ints(&[1, 2]);
    Ok(graph.op("Slice", &[&images, &starts, &stops, &axes]))
}

/// How far the windows reach past the top, the left, the bottom and the right, unless that depends
/// on an open size.
fn overhangs(graph: &Graph, sliding: Sliding, window: &Window, node: &Node) -> Option<[i64; 4]> {
    let input = &node.inputs[0].sizes;
    let output = &graph.program.values[node.outputs.start].ty.sizes;
    let is_transposed = sliding == Sliding::ConvTranspose;
    let (images, positions) = if is_transposed {
        (output, input)
    } else {
        (input, output)
    };

    let mut overhangs = [0; 4];
    for axis in 0..2 {
        let span = ((window.size[axis] - 1) * window.dilation[axis] + 1) as i64;
        let reach = (positions.get(1 + axis) - 1) * window.strides[axis] + span;
        let both_ends = (reach - images.get(1 + axis)).fixed();
        [overhangs[axis], overhangs[2 + axis]] = match window.padding {
            Padding::Causal => [span - 1, 0],
            // A window of one pixel never sticks out.
            Padding::Same if span == 1 && !is_transposed => [0, 0],
            Padding::Same => [both_ends?.max(0) / 2, both_ends? - both_ends?.max(0) / 2],
            _ if is_transposed => [0, both_ends?],
            _ => [0, 0],
        };
    }
    Some(overhangs)
}
