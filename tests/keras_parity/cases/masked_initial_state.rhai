import "../check" as check;

let x = Input([5], #{ dtype: "int32" });
let start = Input([3]);
let words = Embedding(9, 4, #{ mask_zero: true }).apply(x);
let y = GRU(3, #{ return_sequences: true }).apply(words, #{ initial_state: start });
let model = Model([x, start], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/masked_initial_state.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
