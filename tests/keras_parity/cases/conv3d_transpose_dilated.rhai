import "../check" as check;

let model = Sequential([
    Input([5, 6, 4, 2]),
    Dense(4),
    Conv3DTranspose(2, 2, #{ dilation_rate: 2, padding: "same" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv3d_transpose_dilated.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
