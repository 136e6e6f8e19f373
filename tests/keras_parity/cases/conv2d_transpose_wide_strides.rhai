import "../check" as check;

let model = Sequential([
    Input([3, 2, 2]),
    Dense(4),
    Conv2DTranspose(2, [2, 1], #{ strides: 3 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv2d_transpose_wide_strides.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
