import "../check" as check;

let model = Sequential([
    Input([3, 2, 2]),
    Dense(4),
    UpSampling2D([2, 3], #{ interpolation: "bilinear" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/up_sampling2d_bilinear.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
