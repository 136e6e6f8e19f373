// Trains the microcontroller's model on a desktop, and saves the file that tilt.rs keeps in flash.
let options = args(#{ model: `${script_dir()}/tilt.safetensors` });

let readings = random_normal([20000, 3]);
let model = Sequential([Input([3]), Dense(16, #{ activation: "relu" }), Dense(3, #{ activation: "softmax" })]);
model.compile(#{ optimizer: Adam(0.01), loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] });
model.fit(readings, readings.abs().argmax(1), #{ epochs: 10, batch_size: 128 });

// The optimizer's state would only take up flash.
model.save(options.model, #{ include_optimizer: false });
