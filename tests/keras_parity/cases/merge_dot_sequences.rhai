import "../check" as check;

let x = Input([3, 2]);
let a = Dense(4).apply(x);
let b = Dense(4, #{ activation: "tanh" }).apply(x);
let both = Dot([2, 2]).apply([a, b]);
let y = Dense(2).apply(both);
let model = Model(x, y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/merge_dot_sequences.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
