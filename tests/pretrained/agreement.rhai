// A checkpoint gives transformers' output, and its weights after three steps of SGD.
let source = args(#{ source: "" }).source;
let batch = load(`${source}/batch.safetensors`);
let output = batch.remove("output");
let target = batch.remove("target");
let counts = batch.remove("counts");
let model = from_pretrained(source);
assert_close(model.predict(batch), output);

model.save("whole.safetensors");
assert_close(load_model("whole.safetensors").apply(batch), output);

model.compile(SGD(0.1), "mse");
model.fit(batch, target, #{ epochs: 3, sample_weight: counts, verbose: 0, shuffle: false });
model.save_pretrained("trained");
let ours = load("trained/model.safetensors");
let theirs = load(`${source}/trained.safetensors`);
for name in theirs.keys() {
    // The features need no pooler. PyTorch counts batches, and keeps the unbiased variance where Keras does not.
    if name.starts_with("pooler.") || name.ends_with(".num_batches_tracked") { continue; }
    let weight = ours.remove(name);
    assert(type_of(weight) == "Tensor", `${name} was not saved`);
    if !name.ends_with(".running_var") { assert_close(weight, theirs[name]); }
}
assert(ours.keys() == []);
