import "../check" as check;

let model = Sequential([
    Input([3, 2, 5]),
    Dense(4),
    EinsumDense("ab...,bc->ac...", 5, #{ bias_axes: "c" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/einsum_dense_elided_right.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
