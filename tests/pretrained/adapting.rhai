// A base in bfloat16 takes half the room, and trains adapters as one in float32 does.
let cases = args(#{ cases: "" }).cases;
let ids = tensor([[5, 9, 3, 17, 4, 8], [7, 2, 2, 11, 12, 20]]);
let outcomes = ["float32", "bfloat16"].map(|dtype| {
    let model = from_pretrained(`${cases}/GPT2LMHeadModel`, #{ dtype: dtype });
    set_seed(1);
    model.enable_lora(2, #{ targets: ["c_attn", "mlp"] });
    model.compile(Adam(0.01), SparseCategoricalCrossentropy(#{ from_logits: true }));
    let plan = model.plan(ids, ids.roll(-1, 1));
    let losses = model.fit(ids, ids.roll(-1, 1), #{ epochs: 20, verbose: 0 }).loss;
    assert(losses[-1] < losses[0] - 0.02);

    model.save("half.safetensors", #{ dtype: "float16" });
    let tuned = model.predict(ids);
    assert((load_model("half.safetensors").predict(ids) - tuned).abs().max() < 0.02);
    model.save_pretrained(dtype);
    assert_close(from_pretrained(dtype).predict(ids), tuned);
    model.merge_lora();
    assert((model.predict(ids) - tuned).abs().max() < 0.02);
    #{ bytes: plan.weights, losses: tensor(losses) }
});
assert(outcomes[1].bytes < 0.7 * outcomes[0].bytes);
assert((outcomes[0].losses - outcomes[1].losses).abs().max() < 0.01);

// The inputs after the first may be left out.
let bert = from_pretrained(`${cases}/BertForSequenceClassification`);
let expected = bert.predict([ids, ones(ids.shape), zeros(ids.shape)]);
assert_close(bert.predict(ids), expected);
assert_close(bert.apply(#{ input_ids: ids }), expected);
assert_close(bert.clone_model().apply(ids) * 0, zeros([2, 3]));
