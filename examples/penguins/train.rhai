// Tells three species of penguin apart. Cross-validation says how well; then a model that is trained on every
// row is saved for score.rhai, with its scaling inside it and the names that it needs beside it.
import "features" as features;
let options = args(#{ model: "penguins.safetensors", folds: 5 });

fn trained_on(x, y, classes) {
    // Adapted to the training rows only: the test rows must not leak in through their mean.
    let scale = Normalization();
    scale.adapt(x);
    let model = Sequential([Input([x.shape[1]]), scale, Dense(16, "relu"), Dense(classes, "softmax")]);
    model.compile(#{ optimizer: Adam(0.01), loss: "sparse_categorical_crossentropy" });
    model.fit(x, y, #{ epochs: 30, verbose: 0 });
    model
}

let table = read_csv(`${script_dir()}/../data/penguins.csv`).drop_missing(features::measurements());
let islands = table.encode("island").classes;
let species = table.encode("species");
let x = features::of(table, islands);
let y = species.ids;
let classes = species.classes.len();

let confusions = 0;
for fold in k_fold(x.len(), options.folds, #{ stratify: y }) {
    let predicted = trained_on(x[fold.train], y[fold.train], classes).predict(x[fold.test]).argmax(-1);
    confusions += confusion_matrix(y[fold.test], predicted, classes);
}
let right = (confusions * eye(classes)).sum().item().to_int();
print(species.classes);
print(confusions);
print(`${right} of ${x.len()} right in cross-validation`);
assert(right > 0.97 * x.len(), "the model should get at least 97% right");

let model = trained_on(x, y, classes);
model.metadata = #{ species: species.classes, islands: islands };
model.save(options.model);
