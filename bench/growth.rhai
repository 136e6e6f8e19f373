// Times one job at one scale, and prints a JSON line: `job=depth scale=10`.
// The work of "samples", "depth", "length" and "rounds" is in proportion to the scale.
import "timing" as timing;

let options = args(#{ job: "samples", scale: 1 });
let scale = options.scale;

fn compiled(shape, layers) {
    let model = Sequential([Input(shape)] + layers + [Dense(1)]);
    model.compile(#{ optimizer: "adam", loss: "mse" });
    model
}

fn dense_layers(count, units) {
    let layers = [];
    for layer in 0..count { layers.push(Dense(units, #{ activation: "tanh" })); }
    layers
}

fn epoch(x, layers) {
    timing::best_epoch(compiled(x.shape.extract(1), layers), x, random_uniform([x.len(), 1]), 64)
}

let started = timestamp();
let seconds = switch options.job {
    "samples" => epoch(random_uniform([12800 * scale, 128]), dense_layers(2, 128)),
    "depth" => epoch(random_uniform([2560, 128]), dense_layers(10 * scale, 128)),
    "length" => epoch(random_uniform([640, 50 * scale, 16]), [LSTM(64)]),
    "rounds" => {
        let x = random_uniform([256, 32]);
        for round in 0..200 * scale {
            compiled([32], dense_layers(2, 32)).fit(x, x.slice(1, 0, 1), #{ verbose: 0 });
        }
        started.elapsed
    }
    "planning" => {
        compiled([64], dense_layers(1000 * scale, 64)).plan(zeros([64, 64]), zeros([64, 1]));
        started.elapsed
    }
    "normals" => epoch(random_uniform([12800 * scale, 256]), dense_layers(2, 128)),
    "denormals" => {
        // Half the inputs are denormal, and the others make the squares of Adam's gradients so.
        let half = [12800 * scale, 128];
        epoch(concatenate([full(half, 1e-39), random_uniform(half) * 1e-18], 1), dense_layers(2, 128))
    }
    _ => throw `there is no job "${options.job}"`,
};
print(#{ seconds: seconds, peak_bytes: memory().peak_bytes, peak_rss_bytes: memory().peak_rss_bytes }.to_json());
