import "../check" as check;

let model = Sequential([
    Input([4, 3, 2]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "sparse_categorical_crossentropy", metrics: [MeanIoU(3, #{ sparse_y_pred: false }), IoU(3, [1, 2], #{ ignore_class: 0, sparse_y_pred: false })] });
check::against_keras(model, load(`${script_dir()}/metrics_iou.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
