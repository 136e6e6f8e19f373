// The benchmark's data and models, with the sizes of peers/workloads.py.

private fn noise(shape) {
    random_uniform(shape, #{ minval: -1, maxval: 1 })
}

// Noise, brighter or darker by class. The offset is added in place, so that the data never exists twice.
private fn classes(count, shape, batch, held_out) {
    let labels = arange(10).tile([count / 10]);
    let x = noise([count] + shape);
    x += (labels * 0.1 - 0.45).reshape([-1] + shape.map(|size| 1));
    #{ x: x, y: one_hot(labels, 10), batch: batch, held_out: held_out }
}

// The data, training samples first, with the batch size and the number held out.
fn make_data(workload) {
    switch workload {
        "cnn" => classes(7680, [32, 32, 3], 128, 1280),
        "lstm" => {
            let x = noise([5000, 12, 205]);
            #{ x: x, y: x.slice(2, 0, 1), batch: 32, held_out: 1000 }
        }
        "mlp" => {
            let x = noise([25632, 256]);
            #{ x: x, y: one_hot(x.slice(1, 0, 6).argmax(1), 6), batch: 64, held_out: 5127 }
        }
        "autoencoder" => {
            let x = noise([320, 60, 80]);
            #{ x: x, y: x, batch: 32, held_out: 0 }
        }
        "tiny" => {
            let x = noise([64, 8]);
            #{ x: x, y: one_hot(x.slice(1, 0, 3).argmax(1), 3), batch: 32, held_out: 0 }
        }
        "resnet" | "separable" => classes(1280, [32, 32, 3], 64, 0),
        "gru" => classes(2560, [50, 32], 64, 0),
        "transformer" => classes(1280, [64, 128], 32, 0),
        "embedding" => {
            let x = random_int([5120, 20], 0, 100000);
            #{ x: x, y: x.slice(1, 0, 1) / 100000, batch: 256, held_out: 0 }
        }
        "wide" => classes(2560, [1024], 256, 0),
        "unet" => {
            let x = noise([160, 64, 64, 3]);
            #{ x: x, y: x.slice(3, 0, 1), batch: 16, held_out: 0 }
        }
        "conv1d" => classes(2560, [256, 32], 64, 0),
        "bilstm" => classes(1280, [64, 64], 32, 0),
        "discriminator" => classes(640, [64, 64, 3], 64, 0),
        "attention" => classes(80, [1024, 128], 4, 0),
        "deep" => classes(320, [16, 16, 3], 64, 0),
        _ => throw `there is no workload "${workload}"`,
    }
}

private fn through(x, layers) {
    layers.reduce(|x, layer| layer.apply(x), x)
}

private fn normalized(x, filters, size, stride) {
    through(x, [Conv2D(filters, size, #{ strides: stride, padding: "same", use_bias: false }), BatchNormalization()])
}

private fn residual(x, filters, stride) {
    let shortcut = if stride == 1 { x } else { normalized(x, filters, 1, stride) };
    (shortcut + normalized(normalized(x, filters, 3, stride).relu(), filters, 3, 1)).relu()
}

private fn classifier() {
    Dense(10, #{ activation: "softmax" })
}

private fn network(workload, x) {
    let relu = #{ activation: "relu" };
    switch workload {
        "tiny" => through(x, [Dense(16, relu), Dense(3, #{ activation: "softmax" })]),
        "cnn" => {
            let same = relu + #{ padding: "same" };
            through(x, [Conv2D(16, 3, same), Conv2D(16, 3, same), GlobalAveragePooling2D(), classifier()])
        }
        "lstm" => {
            let all = #{ return_sequences: true };
            through(x, [LSTM(75, all), Dropout(0.3), LSTM(75, all), Dropout(0.3), TimeDistributed(Dense(1))])
        }
        "mlp" => through(x, [Dense(128, relu), Dense(64, relu), Dense(6, #{ activation: "softmax" })]),
        "autoencoder" => {
            let layers = [Flatten(), BatchNormalization()];
            for width in [2049, 500, 180, 500, 2049] {
                layers.push(Dense(width, #{ activation: "selu", kernel_initializer: "he_normal" }));
                layers.push(BatchNormalization());
                if width == 2049 { layers.push(Dropout(0.1)); }
            }
            through(x, layers + [Dense(4800, #{ kernel_initializer: "he_normal" }), Reshape([60, 80])])
        }
        "resnet" => {
            x = normalized(x, 16, 3, 1).relu();
            x = residual(residual(residual(x, 16, 1), 32, 2), 64, 2);
            through(x, [GlobalAveragePooling2D(), classifier()])
        }
        "separable" => {
            x = normalized(x, 32, 3, 2).relu();
            for block in [[64, 1], [128, 2], [128, 1], [256, 2]] {
                let depthwise = DepthwiseConv2D(3, #{ strides: block[1], padding: "same", use_bias: false });
                x = normalized(through(x, [depthwise, BatchNormalization()]).relu(), block[0], 1, 1).relu();
            }
            through(x, [GlobalAveragePooling2D(), classifier()])
        }
        "gru" => through(x, [GRU(128), classifier()]),
        "transformer" | "attention" => {
            x = LayerNormalization().apply(x + MultiHeadAttention(4, 32).apply([x, x]));
            x = LayerNormalization().apply(x + through(x, [Dense(512, #{ activation: "gelu" }), Dense(128)]));
            through(x, [GlobalAveragePooling1D(), classifier()])
        }
        "embedding" => through(x, [Embedding(100000, 64), GlobalAveragePooling1D(), Dense(1)]),
        "wide" => through(x, [Dense(2048, relu), Dense(2048, relu), classifier()]),
        "unet" => {
            let same = relu + #{ padding: "same" };
            let skips = [];
            for filters in [16, 32] {
                x = through(x, [Conv2D(filters, 3, same), Conv2D(filters, 3, same)]);
                skips.push(x);
                x = MaxPooling2D().apply(x);
            }
            x = through(x, [Conv2D(64, 3, same), Conv2D(64, 3, same)]);
            for filters in [32, 16] {
                x = Concatenate().apply([Conv2DTranspose(filters, 2, #{ strides: 2 }).apply(x), skips.pop()]);
                x = through(x, [Conv2D(filters, 3, same), Conv2D(filters, 3, same)]);
            }
            Conv2D(1, 1).apply(x)
        }
        "conv1d" => {
            for stage in 0..3 {
                x = through(x, [Conv1D(64, 5, relu + #{ padding: "same" }), MaxPooling1D()]);
            }
            through(x, [GlobalAveragePooling1D(), classifier()])
        }
        "bilstm" => through(x, [Bidirectional(LSTM(128)), classifier()]),
        "discriminator" => {
            for filters in [32, 64, 128, 256] {
                let strided = Conv2D(filters, 4, #{ strides: 2, padding: "same" });
                x = through(x, [strided, LeakyReLU(0.2)]);
            }
            through(x, [Flatten(), classifier()])
        }
        "deep" => {
            x = normalized(x, 16, 3, 1).relu();
            for block in 0..48 { x = residual(x, 16, 1); }
            through(x, [GlobalAveragePooling2D(), classifier()])
        }
    }
}

fn make_model(workload, data, precision) {
    let x = Input(data.x.shape.extract(1), #{ dtype: data.x.dtype });
    let model = Model(x, network(workload, x));
    let classifies = workload !in ["lstm", "autoencoder", "embedding", "unet"];
    model.compile(#{
        optimizer: if workload == "cnn" { SGD(0.1, #{ momentum: 0.9, nesterov: true }) } else { Adam(0.001) },
        loss: if classifies { "categorical_crossentropy" } else { "mse" },
        metrics: if classifies { ["accuracy"] } else { [] },
        precision: precision,
    });
    model
}

fn fit_options(data, epochs) {
    // Half a sample less, so that rounding cannot move the cut.
    let split = if data.held_out > 0 { (data.held_out - 0.5) / data.x.len() } else { 0.0 };
    #{ batch_size: data.batch, epochs: epochs, validation_split: split, verbose: 0 }
}
