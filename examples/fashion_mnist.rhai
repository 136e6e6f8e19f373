// Two convolutions with pooling on Fashion-MNIST, for which the data set's authors list 91.6% test accuracy.
// `data` is the folder of its four IDX files; the default is where Debian's dataset-fashion-mnist puts them.
let options = args(#{ data: "/usr/share/datasets/fashion-mnist", epochs: 12, precision: "float32" });

let fashion = datasets::mnist(options.data);

// The images stay as bytes: the model scales them, a batch at a time.
let image = Input([28, 28], #{ dtype: "uint8" });
let x = Reshape([28, 28, 1]).apply(image / 255);
for filters in [32, 64] {
    x = Conv2D(filters, [3, 3], #{ padding: "same", activation: "relu" }).apply(x);
    x = MaxPooling2D([2, 2]).apply(x);
}
x = Dropout(0.25).apply(Flatten().apply(x));
x = Dense(256, #{ activation: "relu" }).apply(x);
x = Dropout(0.4).apply(x);
let model = Model(image, Dense(10, #{ activation: "softmax" }).apply(x));

model.compile(#{
    optimizer: Adam(0.001),
    loss: "sparse_categorical_crossentropy",
    metrics: ["accuracy"],
    precision: options.precision,
});
model.summary();

// Small steps at the end let the weights settle.
let slow_down = LearningRateScheduler(|epoch, rate| if epoch < options.epochs - 3 { rate } else { rate * 0.4 });
model.fit(fashion.x_train, fashion.y_train, #{ epochs: options.epochs, batch_size: 128, callbacks: [slow_down] });

let score = model.evaluate(fashion.x_test, fashion.y_test, #{ batch_size: 128 });
print(`test accuracy: ${(score.accuracy * 10000).round() / 100}%`);
