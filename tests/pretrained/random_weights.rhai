// Writes random weights beside the config.json of a DistilBERT and of a Llama, whose widths are all 32.
let folders = args(#{ distilbert: "", llama: "" });
fn matrix(rows) { random_normal([rows, 32]) * 0.2 }

let weights = #{
    "embeddings.word_embeddings.weight": matrix(load(`${folders.distilbert}config.json`).vocab_size),
    "embeddings.position_embeddings.weight": matrix(512) * 0.1,
};
for name in ["embeddings.LayerNorm", "transformer.layer.0.sa_layer_norm", "transformer.layer.0.output_layer_norm"] {
    weights[`${name}.weight`] = ones([32]);
    weights[`${name}.bias`] = zeros([32]);
}
for name in ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2"] {
    weights[`transformer.layer.0.${name}.weight`] = matrix(32);
    weights[`transformer.layer.0.${name}.bias`] = zeros([32]);
}
save(`${folders.distilbert}model.safetensors`, weights);

let weights = #{ "embed_tokens.weight": matrix(99), "lm_head.weight": matrix(99) * 5, "norm.weight": ones([32]) };
for block in ["layers.0", "layers.1"] {
    for name in ["input_layernorm", "post_attention_layernorm"] {
        weights[`${block}.${name}.weight`] = ones([32]);
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        weights[`${block}.${name}_proj.weight`] = matrix(32);
    }
}
save(`${folders.llama}model.safetensors`, weights);
