import "../check" as check;

let model = Sequential([
    Input([3, 2, 5]),
    Dense(4),
    EinsumDense("...x,xy->...y", 6, #{ bias_axes: "y" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/einsum_dense_elided.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
