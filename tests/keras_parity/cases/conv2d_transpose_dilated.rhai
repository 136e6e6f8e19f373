import "../check" as check;

let model = Sequential([
    Input([3, 2, 2]),
    Dense(4),
    Conv2DTranspose(2, [3, 2], #{ dilation_rate: 2, padding: "same" }),
    Conv2DTranspose(2, 2, #{ dilation_rate: 2 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv2d_transpose_dilated.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
