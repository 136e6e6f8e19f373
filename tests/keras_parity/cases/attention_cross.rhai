import "../check" as check;

let x = Input([4, 3]);
let values = Input([5, 2]);
let keys = Input([5, 6]);
let outputs = MultiHeadAttention(3, 2, #{ value_dim: 4, output_shape: 5 }).apply(x, values, keys, #{ return_attention_scores: true });
let y = outputs[0];
let scores = outputs[1];
let model = Model([x, values, keys], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/attention_cross.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
