import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    Lambda(|x| x.tanh() * x - x.mean(0)),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/lambda.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
