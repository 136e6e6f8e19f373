// Times a training step at odd, tiny and large sizes, and prints a JSON line for each.
// peers/torch_steps.py reads those lines and times the same steps. `only=Conv2D` keeps the names with that text.
import "timing" as timing;

let options = args(#{ only: "" });

// Two layers where there can be, so that the gradient of a layer's input is timed too.
fn dense(batch, inputs, units) {
    #{
        name: `Dense ${inputs}→${units}→${units}, batch ${batch}`,
        layer: "Dense", batch: batch, shape: [inputs], units: units,
        products: (inputs + units) * units,
    }
}

fn conv(batch, side, channels, units, kernel, stride) {
    let strided = if stride > 1 { `, stride ${stride}` } else { "" };
    #{
        name: `Conv2D ${kernel}×${kernel}${strided}, ${channels}→${units}→${units} on ${side}×${side}, batch ${batch}`,
        layer: "Conv2D", batch: batch, shape: [side, side, channels], units: units, kernel: kernel, stride: stride,
        products: (side * kernel / stride) ** 2 * (channels + units) * units,
    }
}

fn lstm(batch, length, inputs, units) {
    #{
        name: `LSTM ${inputs}→${units} over ${length} steps, batch ${batch}`,
        layer: "LSTM", batch: batch, shape: [length, inputs], units: units,
        products: length * 4 * (inputs + units) * units,
    }
}

fn layers(size) {
    let relu = #{ activation: "relu" };
    switch size.layer {
        "Dense" => [Dense(size.units, relu), Dense(size.units, relu)],
        "Conv2D" => [
            Conv2D(size.units, size.kernel, relu + #{ padding: "same", strides: size.stride }),
            Conv2D(size.units, size.kernel, relu + #{ padding: "same" }),
            GlobalAveragePooling2D(),
        ],
        "LSTM" => [LSTM(size.units)],
    }
}

let sizes = [
    dense(1, 3, 5), dense(1, 1024, 1024), dense(3, 257, 511), dense(7, 33, 17), dense(32, 10000, 9),
    dense(33, 5, 1025), dense(127, 129, 127), dense(255, 1023, 1023), dense(512, 2048, 2048),
    dense(1001, 100, 100), dense(8192, 3, 3), dense(8192, 17, 33), dense(4096, 512, 512),
    conv(1, 8, 1, 2, 3, 1), conv(1, 224, 3, 32, 3, 1), conv(32, 28, 1, 1, 3, 1), conv(32, 28, 1, 6, 5, 1),
    conv(33, 31, 3, 3, 3, 1), conv(7, 29, 5, 17, 3, 1), conv(16, 17, 33, 65, 3, 1), conv(32, 32, 24, 24, 3, 2),
    conv(4, 96, 3, 32, 7, 2), conv(32, 16, 64, 64, 3, 1), conv(32, 14, 127, 129, 1, 1), conv(16, 8, 256, 256, 3, 1),
    conv(8, 4, 512, 512, 3, 1), conv(1, 7, 512, 512, 3, 1), conv(1024, 5, 7, 9, 3, 1),
    lstm(1, 20, 1, 4), lstm(1, 100, 128, 256), lstm(3, 500, 3, 17), lstm(32, 50, 1, 1), lstm(33, 31, 33, 33),
    lstm(7, 25, 300, 129), lstm(64, 2, 1000, 65), lstm(64, 20, 512, 512), lstm(16, 10, 64, 1024),
    lstm(1024, 10, 8, 8), lstm(511, 16, 63, 127),
];
for size in sizes.filter(|size| size.name.contains(options.only)) {
    // About a GFLOP an epoch, with a small batch charged as 16 rows for its update.
    size.steps = min(max(170_000_000 / (size.products * max(size.batch, 16)), 2), 50);
    let model = Sequential([Input(size.shape)] + layers(size) + [Dense(1)]);
    model.compile(#{ optimizer: Adam(0.001), loss: "mse" });
    let rows = size.steps * size.batch;
    let x = random_uniform([rows] + size.shape, -1, 1);
    size.seconds = timing::best_epoch(model, x, random_uniform([rows, 1]), size.batch) / size.steps;
    print(size.to_json());
}
