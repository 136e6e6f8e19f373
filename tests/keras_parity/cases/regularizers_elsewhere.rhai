import "../check" as check;

let model = Sequential([
    Input([5], #{ dtype: "int32" }),
    Embedding(9, 3, #{ embeddings_regularizer: L1L2(0.01, 0.02) }),
    Conv1D(3, 2, #{ kernel_regularizer: "l2", bias_regularizer: "l1" }),
    LayerNormalization(#{ gamma_regularizer: L2(0.03) }),
    Bidirectional(LSTM(2, #{ kernel_regularizer: L1(0.01), recurrent_regularizer: L2(0.05), bias_regularizer: "l2" })),
    Dense(2, #{ kernel_regularizer: "l2", trainable: false }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/regularizers_elsewhere.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
