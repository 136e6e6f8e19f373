import "../check" as check;

let x = Input([6]);
let other = Input([2]);
let both = Concatenate().apply([x, other]);
let hidden = Dense(5, #{ activation: "tanh" }).apply(both);
let price = Dense(1, #{ name: "price" }).apply(hidden);
let kind = Dense(3, #{ activation: "softmax", name: "kind" }).apply(hidden);
let model = Model([x, other], [price, kind]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: ["mse", "sparse_categorical_crossentropy"], metrics: [["mae"], ["accuracy"]], loss_weights: [0.3, 2.0] });
check::against_keras(model, load(`${script_dir()}/outputs_in_order.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0, validation_split: 0.2 });
