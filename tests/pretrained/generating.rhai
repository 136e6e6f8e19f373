// The cache gives the tokens that whole passes do, whatever else is in the batch.
let cases = args(#{ cases: "" }).cases;
fn by_whole_passes(model, prompt, count) {
    let ids = prompt;
    for step in 0..count { ids.push(model.predict(tensor([ids]))[0][-1].argmax().item()); }
    ids
}

set_seed(1);
let prompts = [[5, 9, 3, 17, 4], [7], [11, 12, 20]];
for name in ["GPT2LMHeadModel", "LlamaForCausalLM"] {
    for dtype in ["float32", "bfloat16"] {
        let model = from_pretrained(`${cases}/${name}`, #{ dtype: dtype });
        model.enable_lora(2, #{ alpha: 8 });
        for weight in model.trainable_weights { weight.assign(random_normal(weight.shape)); }
        let endless = #{ max_new_tokens: 10, eos_token_id: [] };
        let rows = model.generate(prompts, endless);
        assert(rows.shape == [3, 15]);
        for (prompt, row) in prompts {
            assert(rows[row][..prompt.len() + 10].to_array() == by_whole_passes(model, prompt, 10));
        }

        let padded = tensor([[5, 9, 3, 17, 4], [0, 0, 0, 0, 7], [11, 12, 20, 0, 0]]);
        model.save("tuned.safetensors");
        let loaded = load_model("tuned.safetensors");
        assert((loaded.generate(#{ input_ids: padded, attention_mask: padded > 0 }, endless) == rows).all());
        assert((model.generate(prompts, endless + #{ temperature: 5, top_k: 1 }) == rows).all());
        assert((model.generate(prompts, endless + #{ temperature: 5 }) != rows).any());

        let first = rows[[0, 5]].item();
        assert(model.generate(prompts[0], #{ max_new_tokens: 10, eos_token_id: first }).shape == [1, 6]);
        let delayed = model.generate(prompts[0], #{ max_new_tokens: 10, min_new_tokens: 3, eos_token_id: first });
        assert((delayed[0][5..8] != first).all());

        let before = memory().tensors;
        for repeat in 0..20 { model.generate(prompts, #{ max_new_tokens: repeat % 5 }); }
        assert(memory().tensors == before);
    }
}
