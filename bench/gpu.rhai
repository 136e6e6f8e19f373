// The GPU benchmark's workloads, with a JSON line for each. It has the values of their first steps, which gpu.py
// compares with the CPU's, and with `timed` the seconds of a step. `small` is for a device that is only emulated.
import "models" as models;
let options = args(#{ workloads: "mlp", timed: false, small: false });

// DistilBERT with random weights, since the machine may have no network. It is written into the working folder.
fn distilbert(blocks, precision) {
    let weights = #{
        "embeddings.word_embeddings.weight": random_normal([30522, 768]) * 0.02,
        "embeddings.position_embeddings.weight": random_normal([512, 768]) * 0.02,
    };
    let norms = ["embeddings.LayerNorm"];
    let shapes = #{ "ffn.lin1": [3072, 768], "ffn.lin2": [768, 3072] };
    for name in ["q", "k", "v", "out"] {
        shapes[`attention.${name}_lin`] = [768, 768];
    }
    for block in 0..blocks {
        let prefix = `transformer.layer.${block}`;
        norms += [`${prefix}.sa_layer_norm`, `${prefix}.output_layer_norm`];
        for name in shapes.keys() {
            weights[`${prefix}.${name}.weight`] = random_normal(shapes[name]) * 0.02;
            weights[`${prefix}.${name}.bias`] = zeros([shapes[name][0]]);
        }
    }
    for name in norms {
        weights[`${name}.weight`] = ones([768]);
        weights[`${name}.bias`] = zeros([768]);
    }
    save("model.safetensors", weights);
    save("config.json", #{ model_type: "distilbert", n_layers: blocks });
    let model = from_pretrained(".", #{ task: "classification", num_labels: 2 });
    let loss = SparseCategoricalCrossentropy(#{ from_logits: true });
    model.compile(#{ optimizer: AdamW(2e-5), loss: loss, precision: precision });
    model
}

fn training(workload, options) {
    let is_pretrained = workload.starts_with("finetune");
    let precision = if workload.ends_with("bfloat16") { "mixed_bfloat16" } else { "float32" };
    let data = if is_pretrained {
        let length = if options.small { 8 } else { 128 };
        #{ x: random_int([160, length], 0, 30522), y: random_int([160], 0, 2), batch: 16 }
    } else {
        models::make_data(workload)
    };
    let model = if is_pretrained {
        distilbert(if options.small { 1 } else { 6 }, precision)
    } else {
        models::make_model(workload, data, "float32")
    };
    let batch = if options.small { 4 } else { data.batch };
    let steps = if options.small { 1 } else { data.x.len() / batch };
    let x = data.x.slice(0, 0, steps * batch);
    let y = data.y.slice(0, 0, steps * batch);

    // The first step runs its kernels one by one, and the second as a graph. The third's loss shows both updates.
    let started = timestamp();
    let fit = #{ batch_size: batch, verbose: 0 };
    let values = model.fit(x, y, fit + #{ epochs: 3, steps_per_epoch: 1 }).loss;
    let report = #{ values: values, first_steps_s: started.elapsed };
    if options.timed {
        let marks = [];
        let mark = LambdaCallback(#{ on_epoch_end: |epoch, logs| marks.push(started.elapsed) });
        model.fit(x, y, fit + #{ epochs: 4, callbacks: [mark] });
        report.step_s = [1, 2, 3].reduce(|best, epoch| min(best, marks[epoch] - marks[epoch - 1]), inf) / steps;
    }
    report
}

// A chain of layers keeps allocation and waiting out of the time of a product.
fn products(options) {
    let size = if options.small { 128 } else { 4096 };
    let x = random_normal([size, size]);
    let kernel = Dense(size, #{ use_bias: false });
    let product = kernel.apply(x);
    let report = #{ values: [product.square().mean().item(), product[-1].abs().mean().item()] };
    if options.timed {
        let count = 32;
        let chain = Input([size]);
        let input = chain;
        for layer in 0..count {
            chain = kernel.apply(chain);
        }
        let model = Model(input, chain);
        report.step_s = inf;
        for round in 0..5 {
            let started = timestamp();
            model.predict(x, #{ batch_size: size })[0][0].item();
            report.step_s = min(report.step_s, started.elapsed / count);
        }
    }
    report
}

for workload in options.workloads.split(",") {
    set_seed(0);
    let report = if workload == "matmul" { products(options) } else { training(workload, options) };
    print((report + #{ workload: workload }).to_json());
}
