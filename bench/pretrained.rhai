// One pretrained-model workload, as in peers/pretrained_peer.py. It prints one JSON line.
//
//   nnscript bench/pretrained.rhai workload=embed|finetune|lora|generate [dtype=bfloat16] [precision=mixed_bfloat16]
//
// Token ids are random, since speed does not depend on them, and no row is padded.
fn tokens(rows, length) { random_int([rows, length], 1000, 20000) }

fn training(model, ids, labels, precision) {
    model.compile(AdamW(2e-5), SparseCategoricalCrossentropy(#{ from_logits: true }), #{ precision: precision });
    || model.train_on_batch(ids, labels)
}

const MINILM = "sentence-transformers/all-MiniLM-L6-v2";
const DISTILBERT = "distilbert/distilbert-base-uncased";
const SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct";

let settings = args(#{ workload: "embed", dtype: "float32", precision: "float32", steps: 4 });
set_seed(0);
let options = #{ dtype: settings.dtype };
let step = switch settings.workload {
    "embed" => {
        let model = from_pretrained(MINILM, options);
        let ids = tokens(32, 128);
        || model.predict(ids)
    }
    "finetune" => {
        let model = from_pretrained(DISTILBERT, options + #{ task: "classification", num_labels: 2 });
        training(model, tokens(16, 128), random_int([16], 0, 2), settings.precision)
    }
    "lora" => {
        let model = from_pretrained(SMOLLM, options);
        model.enable_lora(8, #{ alpha: 16 });
        let ids = tokens(2, 512);
        training(model, ids, ids.roll(-1, 1), settings.precision)
    }
    "generate" => {
        let model = from_pretrained(SMOLLM, options);
        let ids = tokens(1, 32);
        || model.generate(ids, #{ min_new_tokens: 64, max_new_tokens: 64 })
    }
    _ => throw `there is no workload ${settings.workload}`,
};

let seconds = [];
for repeat in 0..settings.steps {
    let start = timestamp();
    step.call();
    seconds.push(start.elapsed);
}
let steady = seconds.extract(1).reduce(|least, each| min(least, each), inf);
print(#{ workload: settings.workload, steady_s: steady, peak_rss_mb: memory().peak_rss_bytes / 1048576.0 }.to_json());
