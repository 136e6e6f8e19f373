import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "cosine_similarity", metrics: [CosineSimilarity(#{ axis: 1 })] });
check::against_keras(model, load(`${script_dir()}/loss_cosine_similarity.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
