import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    EinsumDense("abc,bcd->abd", [7, 3], #{ bias_axes: "b" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/einsum_dense_by_step.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
