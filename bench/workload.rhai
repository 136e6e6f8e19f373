// One benchmark workload on nnscript. It prints the same JSON line as the peers.
// In loop mode each round builds a new model and trains it for an epoch.
let launched = timestamp();
import "models" as models;

let options = args(#{ workload: "mlp", mode: "speed", epochs: 4, rounds: 10, models: 1000, precision: "float32" });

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

// An "epoch" builds, compiles and fits `count` models, and its loss is their mean.
fn tiny(data, count, precision, epochs, on_epoch) {
    let fit = models::fit_options(data, 1);
    for epoch in 0..epochs {
        let total = 0.0;
        for model in 0..count {
            total += models::make_model("tiny", data, precision).fit(data.x, data.y, fit).loss[0];
        }
        on_epoch.call(total / count);
    }
}

let data = if options.workload != "rebuild" { models::make_data(options.workload) };
let data_bytes = memory().bytes;
let marks = [launched.elapsed];
let losses = [];
let resident = [];
let plan = ();
let on_epoch = |loss| {
    marks.push(launched.elapsed);
    losses.push(loss);
};
let looping = options.mode == "loop";
let epochs = if looping { 1 } else { options.epochs };
for round in 0..if looping { options.rounds } else { 1 } {
    if options.workload == "rebuild" {
        rebuild(epochs, on_epoch);
    } else if options.workload == "tiny" {
        tiny(data, options.models, options.precision, epochs, on_epoch);
    } else {
        let model = models::make_model(options.workload, data, options.precision);
        let fit = models::fit_options(data, epochs);
        fit.callbacks = [LambdaCallback(#{ on_epoch_end: |epoch, logs| on_epoch.call(logs.loss) })];
        model.fit(data.x, data.y, fit);
        if round == 0 { plan = model.plan(data.x, data.y, fit); }
    }
    if looping { resident.push(memory().rss_bytes / 1048576.0); }
}

let seconds = losses.map(|loss, epoch| marks[epoch + 1] - marks[epoch]);
let later = seconds.extract(min(1, seconds.len() - 1));
later.sort();
print(#{
    peer: "nnscript",
    version: version(),
    workload: options.workload,
    mode: options.mode,
    startup_s: marks[0],
    first_s: seconds[0],
    steady_s: later[later.len() / 2],
    epoch_s: seconds,
    peak_rss_mb: memory().peak_rss_bytes / 1048576.0,
    rss_mb: resident,
    final_loss: losses[-1],
    data_bytes: data_bytes,
    plan: plan,
}.to_json());
