import "../check" as check;

let x = Input([4, 3]);
let y = MultiHeadAttention(2, 3).apply(x, x, #{ use_causal_mask: true });
let model = Model(x, y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/attention_causal.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
