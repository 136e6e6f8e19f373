import "../check" as check;

let x = Input([5], #{ dtype: "int32" });
let queries = Input([3, 2]);
let words = Embedding(9, 4, #{ mask_zero: true }).apply(x);
let y = MultiHeadAttention(2, 2).apply(queries, words);
let model = Model([x, queries], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_attention_values.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
