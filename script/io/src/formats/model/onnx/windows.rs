//! Convolution and pooling. ONNX has its channels first, and runtimes cancel the transposes between layers.

use nnscript_core::Result;

use super::depends_on_size;
use super::graph::{Graph, Wire};
use super::program::{Node, Size};
use super::proto::Attribute;

pub(super) fn translate(graph: &mut Graph, node: &Node, inputs: &[Wire]) -> Result<Wire> {
    let (size, strides, dilation) = (node.ints("size")?, node.ints("strides")?, node.ints("dilation")?);
    let (input, output) = (&node.inputs[0].shape, &graph.program.values[node.outputs[0]].shape);
    let (padding, is_transposed) = (node.option("padding")?.as_str(), node.op() == "conv2d_transpose");
    let (images, positions) = if is_transposed { (output, input) } else { (input, output) };

    // How far the windows reach before the first pixel and past the last, down and then across.
    let (mut pads, mut is_fixed) = ([0; 4], true);
    for axis in 0..2 {
        let (span, length) = ((size[axis] - 1) * dilation[axis] + 1, &images[1 + axis]);
        let reach =
            Size(positions[1 + axis].0.iter().map(|count| (count - 1) * strides[axis] + span).collect());
        let overhang = reach.with(length, |reach, length| reach - length).0[0];
        pads[axis] = match padding {
            Some("causal") => span - 1,
            Some("same") => overhang.max(0) / 2,
            _ => 0,
        };
        pads[2 + axis] = if is_transposed || padding == Some("same") { overhang - pads[axis] } else { 0 };
        is_fixed &= is_transposed
            || padding != Some("same")
            || length.fixed().is_some()
            || strides[axis] == 1
            || span == 1;
    }
    let mut options = vec![Attribute::list("kernel_shape", size), Attribute::list("strides", strides)];
    options.push(match (is_fixed, dilation == [1, 1]) {
        (true, _) => Attribute::list("pads", pads.map(|pad| pad.max(0))),
        (false, true) => Attribute::text("auto_pad", "SAME_UPPER"),
        (false, false) => {
            return Err(depends_on_size("the padding of a convolution with both strides and dilation"));
        }
    });
    options.push(Attribute::list("dilations", dilation));

    let x = graph.transpose(&inputs[0], &[0, 3, 1, 2]);
    let y = match node.op() {
        "max_pool2d" => graph.with("MaxPool", &[&x], options),
        "depthwise_conv2d" => {
            let channels = input[3].fixed().ok_or_else(|| depends_on_size("its number of channels"))?;
            let kernel = graph.transpose(&inputs[1], &[2, 0, 1]);
            let kernel = graph.along("Unsqueeze", &kernel, &[1]);
            options.push(Attribute::int("group", channels));
            graph.with("Conv", &[&x, &kernel], options)
        }
        _ => {
            let kernel = graph.transpose(&inputs[1], &[3, 2, 0, 1]);
            // Pixels that no window reaches.
            options.extend(
                is_transposed
                    .then(|| Attribute::list("output_padding", [2, 3].map(|end| (-pads[end]).max(0)))),
            );
            graph.with(if is_transposed { "ConvTranspose" } else { "Conv" }, &[&x, &kernel], options)
        }
    };
    Ok(graph.transpose(&y, &[0, 2, 3, 1]))
}
