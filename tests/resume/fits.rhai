// Several fits with every callback that writes files. At the moment numbered `pause` it prints "paused" and waits.
let options = args(#{
    fits: 2, epochs: 3, append: false, keep: false, double: false, save_freq: "epoch",
    new_models: false, own_backups: false, own_files: false, reuse_callbacks: false, by_epoch: false,
    pause: -1, wait: 0.0,
});

let moments = 0;
let moment = || {
    if moments == options.pause {
        print("paused");
        sleep(options.wait);
    }
    moments += 1;
};

let make_callbacks = |fit| {
    let backup = if options.own_backups { `backup/${fit}` } else { "backup" };
    let files = if options.own_files { `out/${fit}` } else { "out" };
    let save_freq = switch options.save_freq { "batches" => 3, "never" => false, _ => "epoch" };
    let callbacks = [
        LambdaCallback(#{ on_train_begin: |logs| moment.call(), on_epoch_begin: |epoch, logs| moment.call() }),
        BackupAndRestore(backup, save_freq, options.double, !options.keep),
        ModelCheckpoint(`${files}/best.safetensors`, #{ save_best_only: true }),
        CSVLogger(`${files}/log.csv`, #{ append: options.append }),
        TensorBoard(`${files}/board`, 2, #{ update_freq: 1 }),
        // The last epoch makes things worse, so the best checkpoint is not the last.
        LearningRateScheduler(|epoch, rate| if epoch == 2 { 2.0 } else { 0.05 }),
        EarlyStopping(#{ patience: 9, restore_best_weights: true }),
        LambdaCallback(#{
            on_batch_end: |batch, logs| moment.call(),
            on_epoch_end: |epoch, logs| moment.call(),
            on_train_end: |logs| moment.call(),
        }),
    ];
    if options.by_epoch {
        callbacks.push(ModelCheckpoint(files + "/epoch-{epoch}.safetensors"));
    }
    #{ list: callbacks, files: files }
};

let x = random_normal([20, 3]);
let y = x.sum(1);
let model = ();
let callbacks = ();
let results = [];
for fit in 0..options.fits {
    if fit == 0 || options.new_models {
        model = Sequential([Input([3]), Dense(2 + fit), Dropout(0.1), Dense(1)]);
        model.compile(Adam(), "mse");
    }
    if fit == 0 || !options.reuse_callbacks {
        callbacks = make_callbacks.call(fit);
    }
    results.push(model.fit(x, y, #{
        epochs: options.epochs, batch_size: 8, validation_split: 0.2, verbose: 0, callbacks: callbacks.list,
    }));
    moment.call();

    // The next fit may write over these, so a resumed run has to put them back.
    results.push(load_model(`${callbacks.files}/best.safetensors`).evaluate(x, y).loss);
    results.push(read_csv(`${callbacks.files}/log.csv`).loss.to_array());
    if options.by_epoch {
        results.push(load_model(`${callbacks.files}/epoch-3.safetensors`).evaluate(x, y).loss);
    }
    moment.call();
}
print([results, model.predict(x).sum().item(), random_normal([1]).item()]);
