import "../check" as check;

let x = Input([5], #{ dtype: "int32" });
let words = Embedding(9, 4, #{ mask_zero: true }).apply(x);
let mixed = GroupQueryAttention(2, 4, 1, #{ use_bias: false }).apply(words, words, #{ use_causal_mask: true });
let y = Dense(2).apply(mixed);
let model = Model(x, y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_grouped.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
