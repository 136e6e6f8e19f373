import "../check" as check;

let encoder = Dense(3, #{ activation: "tanh", kernel_regularizer: L2(0.05) });
let x = Input([6]);
let other = Input([6]);
let a = encoder.apply(x);
let b = encoder.apply(other);
let gap = Subtract().apply([a, b]);
let y = Dense(2).apply(gap);
let model = Model([x, other], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/shared_layers.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
