//! ResNet (He et al., 2016), for images of any size.

use nnscript_core::nn::{BatchNormalization, Conv2D, GlobalAveragePooling2D, MaxPooling2D};
use nnscript_core::{DType, OPEN, Padding, Result, Tensor};

use super::Family;
use crate::errors;
use crate::pretrained::Task;
use crate::pretrained::net::Net;

pub(super) const FAMILY: Family = Family {
    model_type: "resnet",
    prefix: "resnet.",
    classes: &[
        (Task::Features, "ResNetModel"),
        (Task::Classification, "ResNetForImageClassification"),
    ],
    build,
};

fn build(net: &Net, task: Task) -> Result<Tensor> {
    let Net { config, base, .. } = *net;
    let activation = config.activation("hidden_act", "relu")?;
    let widths = config.sizes("hidden_sizes", &[256, 512, 1024, 2048])?;
    let depths = config.depths("depths", &[3, 4, 6, 3])?;
    if widths.len() != depths.len() {
        return Err(errors::file(format!(
            "its hidden_sizes {widths:?} and its depths {depths:?} differ in length"
        )));
    }
    let downsamples_first = config.flag("downsample_in_first_stage", false)?;

    let images = net.input(
        "pixel_values",
        &[OPEN, OPEN, config.size("num_channels", 3)?],
        DType::F32,
    )?;
    let stem = Convolution {
        filters: config.size("embedding_size", 64)?,
        size: 7,
        stride: 2,
    };
    let mut x =
        activation.apply(&stem.apply(net, &format!("{base}embedder.embedder"), &images)?)?;
    let pool = MaxPooling2D::new().pool_size(3).strides(2);
    x = net.apply(
        &format!("{base}embedder.pooler"),
        pool,
        &framed(&x, 1, f64::NEG_INFINITY)?,
    )?;

    for (stage, (&filters, &depth)) in widths.iter().zip(&depths).enumerate() {
        for block in 0..depth {
            let at = |module: &str| format!("{base}encoder.stages.{stage}.layers.{block}.{module}");
            let stride = if block == 0 && (stage > 0 || downsamples_first) {
                2
            } else {
                1
            };
            let mut change = x.clone();
            for (index, convolution) in branch(net, filters, stride)?.into_iter().enumerate() {
                if index > 0 {
                    change = activation.apply(&change)?;
                }
                change = convolution.apply(net, &at(&format!("layer.{index}")), &change)?;
            }
            if stride > 1 || x.shape()[3] != filters {
                x = Convolution {
                    filters,
                    size: 1,
                    stride,
                }
                .apply(net, &at("shortcut"), &x)?;
            }
            x = activation.apply(&change.add(&x)?)?;
        }
    }
    if task == Task::Features {
        return Ok(x);
    }

    net.start_head();
    net.classifier(
        "classifier.1",
        &net.apply("resnet.pooler", GlobalAveragePooling2D::new(), &x)?,
    )
}

/// The convolutions of a block, beside its shortcut.
fn branch(net: &Net, filters: usize, stride: usize) -> Result<Vec<Convolution>> {
    let of = |filters, size, stride| Convolution {
        filters,
        size,
        stride,
    };
    let narrow = filters / 4;
    Ok(match net.config.text("layer_type", "bottleneck")? {
        "basic" => vec![of(filters, 3, stride), of(filters, 3, 1)],
        "bottleneck" if net.config.flag("downsample_in_bottleneck", false)? => {
            vec![of(narrow, 1, stride), of(narrow, 3, 1), of(filters, 1, 1)]
        }
        "bottleneck" => vec![of(narrow, 1, 1), of(narrow, 3, stride), of(filters, 1, 1)],
        _ => return Err(net.config.unimplemented("layer_type")),
    })
}

/// One that is followed by batch normalization.
struct Convolution {
    filters: usize,
    size: usize,
    stride: usize,
}

impl Convolution {
    fn apply(&self, net: &Net, name: &str, x: &Tensor) -> Result<Tensor> {
        // With a stride, "same" would pad one side more than the other.
        let (x, padding) = match self.stride {
            1 => (x.clone(), Padding::Same),
            _ => (framed(x, self.size / 2, 0.0)?, Padding::Valid),
        };
        let layer = Conv2D::new(self.filters, self.size)
            .strides(self.stride)
            .padding(padding)
            .use_bias(false);
        let convolved = net.apply(&format!("{name}.convolution"), layer, &x)?;
        net.apply(
            &format!("{name}.normalization"),
            BatchNormalization::new().momentum(0.9).epsilon(1e-5),
            &convolved,
        )
    }
}

fn framed(images: &Tensor, width: usize, value: f64) -> Result<Tensor> {
    images.pad([[0; 2], [width; 2], [width; 2], [0; 2]], value)
}
