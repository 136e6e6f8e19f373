import "../check" as check;

let x = Input([4, 3]);
let values = Input([5, 2]);
let outputs = MultiHeadAttention(2, 2, #{ use_bias: false }).apply(x, values, #{ return_attention_scores: true, use_causal_mask: true });
let y = outputs[0];
let scores = outputs[1];
let flat = Flatten().apply(scores);
let model = Model([x, values], [y, flat]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/attention_scores.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
