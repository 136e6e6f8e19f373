// A ResNet-18 that was trained on ImageNet learns handwritten digits, with only a new head. Its weights are public:
//
//     hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
//     nnscript examples/resnet/fine_tune.rhai weights=resnet18/model.safetensors
import "resnet18" as resnet;

let options = args(#{ weights: "resnet18/model.safetensors", size: 64, epochs: 30, save_to: "digits_resnet.safetensors" });

let base = resnet::build(#{ classes: () });
base.load_torch_weights(options.weights, #{ ignore: "fc" });
base.trainable = false;

let digits = read_csv(`${script_dir()}/../data/digits.csv`);
let x = digits.drop(["digit"]).to_tensor().reshape([-1, 8, 8, 1]) / 16;
let y = digits["digit"];

let features = Sequential([
    Input([8, 8, 1]),
    Resizing(options.size, options.size),
    Lambda(|grey| grey.tile([1, 1, 1, 3])),
    // ImageNet's colours, which the weights expect.
    Normalization(#{ mean: [0.485, 0.456, 0.406], variance: tensor([0.229, 0.224, 0.225]).square() }),
    base,
]);

// The frozen base gives the same features in every epoch, so they are worked out once.
let head = Sequential([Input([512]), Dropout(0.2), Dense(10, "softmax")]);
head.compile(Adam(0.003), "sparse_categorical_crossentropy");
head.fit(features.predict(x[300..]), y[300..], #{ epochs: options.epochs, verbose: 0 });

let model = Sequential([features, head]);
model.compile(#{ loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] });
let accuracy = model.evaluate(x[..300], y[..300]).accuracy;
print(`held-out accuracy ${(accuracy * 1000).round() / 10}%`);
assert(accuracy > 0.85, "ImageNet's features should tell digits apart");
model.save(options.save_to, #{ dtype: "float16" });
