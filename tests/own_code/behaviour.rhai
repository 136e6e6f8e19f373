// What an instance of each family does, as text. `options.rs` adds a `check` for each option of each class.
fn numbers(value) {
    if type_of(value) == "array" { value.map(|item| numbers(item)) } else { value.to_array() }
}

fn of_layer_on(make, options, shapes) {
    set_seed(1);
    let layer = make.call(options);
    let lowest = if `${layer}`.contains("Embedding") { 0 } else { -2 };
    let x = shapes.map(|shape| random_uniform([4] + shape, 0, 4).floor() + lowest);
    x[0][[0, 0]] = 0;
    x[0][[1, 0]] = 1;
    let inputs = shapes.map(|shape| Input(shape, #{ batch_size: 4 }));
    let model = Model(inputs, layer.apply(inputs));
    let seen = [model.outputs.map(|output| output.mask == ()), model.weights.map(|w| w.shape)];
    if model.trainable_weights.len() > 0 {
        model.compile(SGD(0.1), |y, p| p.sin().mean());
        for step in 0..2 { seen.push(model.train_on_batch(x, model.outputs.map(|output| zeros(output.shape)))); }
    }
    for training in [true, false] { seen.push(numbers(model.apply(x, #{ training: training }))); }
    seen
}

fn of_preprocessing(layer, data, options) {
    if !regex_full_match(`${layer}`, "(Text|String|Integer|Category|Discret).*") { throw "no such layer"; }
    if "vocabulary" !in options && "bin_boundaries" !in options && !`${layer}`.starts_with("Category") {
        layer.adapt(data);
    }
    let seen = [];
    try { seen.push(layer.get_vocabulary()); } catch {}
    try { seen.push(layer.apply(data).to_array()); } catch (error) { seen.push(error.message); }
    seen
}

// On each kind of input that it takes.
fn of_layer(make, options) {
    let seen = [];
    let integers = (arange(300) * arange(300) % 11).reshape([-1, 2]);
    for data in [["a", "b", "a", "B, c d e", "f"].map(|text| [text]), integers, [[0, 1, 1]]] {
        try { seen.push(of_preprocessing(make.call(options), data, options)); } catch {}
    }
    for shapes in [[[4]], [[7, 4]], [[7, 7, 4]], [[5, 5, 5, 4]], [[7, 4], [7, 4]]] {
        try { seen.push(of_layer_on(make, options, shapes)); } catch {}
    }
    if seen.is_empty() { throw "the options are refused"; }
    seen
}

fn of_training(optimizer, dense, callbacks) {
    let model = Sequential([Input([3]), Dense(3, dense)]);
    let x = random_normal([8, 3]);
    model.compile(optimizer, "mse");
    let options = #{ epochs: 8, batch_size: 4, validation_data: [x, -x], verbose: 0, callbacks: callbacks };
    let history = model.fit(x, 3 * x, options);
    [history, numbers(model.get_weights())]
}

fn of_scores(score) {
    let outputs = random_normal([40, 6]).softmax();
    let ids = random_int([40], 0, 6);
    let seen = [];
    for pair in [[one_hot(ids, 6), outputs], [ids, outputs], [one_hot(ids, 6), outputs.argmax(1)]] {
        try { seen.push(score.call(pair[0], pair[1])); } catch { seen.push("refused"); }
    }
    if seen.all(|it| type_of(it) == "string") { throw "the options are refused"; }
    seen
}

fn behaviour(family, make, options) {
    if family == "layer" { return `${of_layer(make, options)}`; }
    set_seed(1);
    let made = make.call(options);
    let seen = switch family {
        "optimizer" => of_training(made, #{}, []),
        "schedule" => numbers(made.apply(arange(9))),
        "callback" => of_training(SGD(0.1), #{}, [made]),
        "loss" => of_scores(|a, b| numbers(made.apply(a, b))),
        "metric" => of_scores(|a, b| { made.update_state(a, b); made.result() }),
        "initializer" => {
            let layer = Layer(|shape| {
                let w = weight([3, if `${made}`.starts_with("Identity") { 3 } else { 5 }], #{ initializer: made });
                |x| x @ w
            });
            numbers(layer.apply(eye(3)))
        }
        _ => {
            let dense = #{};
            dense[`kernel_${family}`] = made;
            of_training(SGD(0.1), dense, [])
        }
    };
    `${seen}`
}

// Prints the option unless one of the candidates makes a difference.
fn check(family, class, option, make, context, candidates) {
    // The callbacks' own tests check what they say.
    if option == "verbose" { return; }
    let outcomes = [];
    try { outcomes.push(behaviour(family, make, context)); } catch {}
    for candidate in candidates {
        let options = context;
        options[option] = candidate;
        try { outcomes.push(behaviour(family, make, options)); } catch {}
        if outcomes.len() > 1 && outcomes[-1] != outcomes[0] { return; }
    }
    print(`${class}'s ${option} changes nothing in ${outcomes.len()} tries`);
}
