// One benchmark workload on nnscript, with the sizes and data of peers/workloads.py.
// It prints the same JSON line as the peers.
let launched = timestamp();
let options = args(#{ workload: "mlp" });

const EPOCHS = 4;

fn noise(shape) {
    random_uniform(shape, #{ minval: -1, maxval: 1 })
}

// The data, training samples first, with the batch size and the number held out.
fn make_data(workload) {
    switch workload {
        "cnn" => {
            let labels = arange(10).tile([768]);
            let x = noise([7680, 32, 32, 3]) + (labels * 0.1 - 0.45).reshape([-1, 1, 1, 1]);
            #{ x: x, y: one_hot(labels, 10), batch: 128, held_out: 1280 }
        }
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
        "rebuild" => (),
        _ => throw `there is no workload "${workload}"; use cnn, lstm, mlp, autoencoder or rebuild`,
    }
}

fn make_layers(workload) {
    switch workload {
        "cnn" => [
            Conv2D(16, 3, #{ padding: "same", activation: "relu" }),
            Conv2D(16, 3, #{ padding: "same", activation: "relu" }),
            GlobalAveragePooling2D(),
            Dense(10, #{ activation: "softmax" }),
        ],
        "lstm" => [
            LSTM(75, #{ return_sequences: true }),
            Dropout(0.3),
            LSTM(75, #{ return_sequences: true }),
            Dropout(0.3),
            TimeDistributed(Dense(1)),
        ],
        "mlp" => [
            Dense(128, #{ activation: "relu" }),
            Dense(64, #{ activation: "relu" }),
            Dense(6, #{ activation: "softmax" }),
        ],
        "autoencoder" => {
            let layers = [Flatten(), BatchNormalization()];
            for width in [2049, 500, 180, 500, 2049] {
                layers.push(Dense(width, #{ activation: "selu", kernel_initializer: "he_normal" }));
                layers.push(BatchNormalization());
                if width == 2049 { layers.push(Dropout(0.1)); }
            }
            layers + [Dense(4800, #{ kernel_initializer: "he_normal" }), Reshape([60, 80])]
        }
    }
}

fn train(workload, data, epochs, on_epoch) {
    let model = Sequential([Input(data.x.shape.extract(1))] + make_layers(workload));
    let classifies = workload in ["cnn", "mlp"];
    model.compile(#{
        optimizer: if workload == "cnn" { SGD(0.1, #{ momentum: 0.9, nesterov: true }) } else { Adam(0.001) },
        loss: if classifies { "categorical_crossentropy" } else { "mse" },
        metrics: if classifies { ["accuracy"] } else { [] },
    });
    // Half a sample less, so that rounding cannot move the cut.
    let split = if data.held_out > 0 { (data.held_out - 0.5) / data.x.len() } else { 0.0 };
    model.fit(data.x, data.y, #{
        batch_size: data.batch,
        epochs: epochs,
        validation_split: split,
        callbacks: [LambdaCallback(#{ on_epoch_end: |epoch, logs| on_epoch.call(logs.loss) })],
        verbose: 0,
    });
}

fn rebuild(epochs, on_epoch) {
    let x = ones([100, 1000]);
    for epoch in 0..epochs {
        let mean_square = 0.0;
        for layer in 0..100 {
            mean_square = Dense(1000).apply(x).square().mean().item();
        }
        on_epoch.call(mean_square);
    }
}

let data = make_data(options.workload);
let marks = [launched.elapsed];
let losses = [];
let on_epoch = |loss| {
    marks.push(launched.elapsed);
    losses.push(loss);
};
if options.workload == "rebuild" { rebuild(EPOCHS, on_epoch) } else { train(options.workload, data, EPOCHS, on_epoch) }

let seconds = [];
for epoch in 0..EPOCHS { seconds.push(marks[epoch + 1] - marks[epoch]); }
let later = seconds.extract(1);
later.sort();
print(#{
    peer: "nnscript",
    version: version(),
    workload: options.workload,
    mode: "speed",
    startup_s: marks[0],
    first_s: seconds[0],
    steady_s: later[later.len() / 2],
    epoch_s: seconds,
    peak_rss_mb: memory().peak_rss_bytes / 1048576.0,
    rss_mb: [],
    round_s: (),
    final_loss: losses[-1],
}.to_json());
