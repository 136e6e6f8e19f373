// Tunes a network on handwritten digits. Kill it at any moment and run it again: it goes on from its journal.
// Under mpirun, each rank takes whole trials.
let options = args(#{ trials: 60, journal: "digits.jsonl" });

let table = read_csv(`${script_dir()}/data/digits.csv`);
let order = permutation(table.len());
let x = (table.drop(["digit"]).to_tensor() / 16)[order];
let y = table["digit"][order];

let space = #{
    rate: log_uniform(1e-4, 1e-1),
    units: choice([32, 64, 128]),
    layers: int_range(1, 3),
    dropout: uniform(0, 0.5),
};

let trials = search(space, |hp| {
    let model = Sequential([Input([64])]);
    for layer in 0..hp.layers {
        model.add(Dense(hp.units, "relu"));
        model.add(Dropout(hp.dropout));
    }
    model.add(Dense(10, "softmax"));
    model.compile(Adam(hp.rate), "sparse_categorical_crossentropy");
    let stopping = MedianStopping(#{ start_from_epoch: 2 });
    model.fit(x, y, #{ epochs: 15, validation_split: 0.2, callbacks: stopping }).val_loss[-1]
}, #{ trials: options.trials, journal: options.journal });

write_csv(`${options.journal}.csv`, read_journal(options.journal));
plot_journal(options.journal, `${options.journal}.svg`);
print(`best: ${trials[0].params}, with a validation loss of ${trials[0].score}`);
