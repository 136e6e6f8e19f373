// A large table is updated by the rows that a batch looks up, with the results of updating it whole.
fn trained(optimizer, is_sparse) {
    set_seed(1);
    // A limit that nothing reaches makes the gradient whole, and changes none of its bits.
    let options = optimizer.options + if is_sparse { #{} } else { #{ clipvalue: 1e30 } };
    let table = Embedding(5000, 20, #{ mask_zero: true });
    let model = Sequential([Input([7], #{ dtype: "int32" }), table, GlobalAveragePooling1D(), Dense(1)]);
    model.compile(optimizer.make.call(options), "mse");
    let ids = random_int([50, 7], 0, 40) * random_int([50, 7], 0, 2) * 127;
    let y = random_normal([50, 1]);
    let fit = #{ epochs: 3, batch_size: 16, verbose: 0 };
    let before = table.weights[0] * 1;
    let plan = model.plan(ids, y, fit);
    model.fit(ids, y, fit);
    let is_used = one_hot(ids.flatten(), 5000).sum(0) > 0;
    #{ is_used: is_used, before: before, after: table.weights[0] * 1, workspace: plan.workspace }
}

let optimizers = [
    #{ make: |options| SGD(0.1, options), options: #{} },
    #{ make: |options| Adagrad(0.1, options), options: #{} },
    #{ make: |options| Adam(0.1, options), options: #{ lazy: true, amsgrad: true } },
    #{ make: |options| AdamW(0.1, options), options: #{ lazy: true, weight_decay: 0.5 } },
];
for optimizer in optimizers {
    let sparse = trained(optimizer, true);
    let whole = trained(optimizer, false);
    assert((sparse.after == whole.after).all());
    assert(sparse.workspace < 200000 && whole.workspace > 5000 * 20 * 4);
    // Row 0 is padding.
    let has_moved = (sparse.after != sparse.before).any(1);
    assert((has_moved == (sparse.is_used & (arange(5000) > 0))).all());
}

// By default Adam's averages go on moving a row after its batch, as Keras's do.
let plain = trained(#{ make: |options| Adam(0.1, options), options: #{ amsgrad: true } }, true);
assert((plain.after - trained(optimizers[2], true).after).abs().max() > 0.01);
