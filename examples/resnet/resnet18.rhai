// ResNet-18, with each layer named after its module in torchvision and timm, so that their weights load as they are.

/// For images of any size. With `classes: ()` it ends in 512 features rather than in logits.
fn build(options) {
    let image = Input([(), (), 3]);
    let x = convolve(image, 64, 7, 2, "conv1", "bn1").relu();
    // After a ReLU nothing is below zero, so zeros pad the pooling as well as PyTorch's minus infinity does.
    x = MaxPooling2D(3, 2).apply(ZeroPadding2D(1).apply(x));
    for (filters, stage) in [64, 128, 256, 512] {
        x = block(x, filters, if stage == 0 { 1 } else { 2 }, `layer${stage + 1}.0`);
        x = block(x, filters, 1, `layer${stage + 1}.1`);
    }
    x = GlobalAveragePooling2D().apply(x);
    if options.classes != () {
        x = Dense(options.classes, #{ name: "fc" }).apply(x);
    }
    Model(image, x, #{ name: "resnet18" })
}

private fn block(x, filters, stride, name) {
    let y = convolve(x, filters, 3, stride, `${name}.conv1`, `${name}.bn1`).relu();
    y = convolve(y, filters, 3, 1, `${name}.conv2`, `${name}.bn2`);
    if stride > 1 {
        x = convolve(x, filters, 1, stride, `${name}.downsample.0`, `${name}.downsample.1`);
    }
    (x + y).relu()
}

private fn convolve(x, filters, size, stride, convolution, normalization) {
    // PyTorch pads both sides alike. With a stride, "same" would pad the end more than the start.
    let padding = if stride == 1 { "same" } else { "valid" };
    if stride > 1 && size > 1 {
        x = ZeroPadding2D(size / 2).apply(x);
    }
    x = Conv2D(filters, size, stride, padding, #{ use_bias: false, name: convolution }).apply(x);
    BatchNormalization(#{ epsilon: 1e-5, momentum: 0.9, name: normalization }).apply(x)
}
