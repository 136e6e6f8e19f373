// Times one job at one scale, and prints a JSON line: `job=depth scale=10`.
// A job's work is in proportion to the scale, except that "lstm" has that many times the units.
import "timing" as timing;

let options = args(#{ job: "samples", scale: 1, folder: "." });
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

// The seconds that one call takes.
fn once(work) {
    let started = timestamp();
    work.call();
    started.elapsed
}

fn numbered(count, value) {
    let map = #{};
    for i in 0..count { map[`c${i}`] = value; }
    map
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
    "assignment" => {
        let x = zeros([2000 * scale, 256]);
        for i in 0..x.len() { x[i] = i; }
        started.elapsed
    }
    "unrolling" => {
        let steps = 200 * scale;
        let model = compiled([steps, 4], [LSTM(16, #{ recurrent_dropout: 0.1 })]);
        once(|| model.fit(ones([8, steps, 4]), zeros([8]), #{ verbose: 0 }))
    }
    "lstm" => once(|| compiled([4, 16], [LSTM(512 * scale)]).get_weights()),
    "cells" => {
        let table = Table(#{ word: numbered(10000 * scale, ()).keys(), number: arange(10000 * scale) });
        once(|| for i in 0..table.len() { [table.word[i], table.number[i]]; })
    }
    "columns" => {
        let table = Table(numbered(5000 * scale, [1]));
        once(|| [table.select(table.columns), table.drop(table.columns)])
    }
    "trials" => once(|| search(#{ a: uniform(0, 1) }, |hp| hp.a, #{ trials: 5000 * scale, sampler: "random" })),
    "journal" => {
        let path = `${options.folder}/${scale}.jsonl`;
        let space = #{ a: choice(numbered(1000 * scale, ()).keys()) };
        let run = || search(space, |hp| 1, #{ sampler: "grid", seed: 0, journal: path });
        run.call();
        once(run) + once(|| plot_journal(path, `${options.folder}/journal.svg`))
    }
    "arrays" => {
        let path = `${options.folder}/arrays.safetensors`;
        let arrays = numbered(5000 * scale, ones([1]));
        save(path, arrays);
        once(|| load(path, #{ only: arrays.keys() }))
    }
    "torch" => {
        let path = `${options.folder}/torch.safetensors`;
        let model = compiled([4], [Flatten()] + dense_layers(400 * scale, 4));
        let state = #{};
        for layer in model.layers.extract(1) {
            let weights = layer.get_weights();
            state[`${layer.name}.weight`] = weights[0].transpose();
            state[`${layer.name}.bias`] = weights[1];
        }
        save(path, state);
        once(|| model.load_torch_weights(path))
    }
    "charts" => {
        let history = numbered(2000 * scale, [1, 2]);
        once(|| plot(history, `${options.folder}/charts.svg`))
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
