// Grad-CAM shows where a saved model looks. Each image has one bar, lying or standing, in one of its corners.
let options = args(#{ path: "bars.safetensors" });

fn images(count) {
    let standing = random_int([count], 0, 2);
    let corner = random_int([count], 0, 4);
    let bar = zeros([8, 8]);
    bar[[3..5, 1..7]] = 1;
    let places = one_hot(corner, 4).reshape([count, 2, 1, 2, 1]);
    let bars = stack([bar, bar.transpose()])[standing].reshape([count, 1, 8, 1, 8]);
    let pixels = (places * bars).reshape([count, 16, 16, 1]) + random_normal([count, 16, 16, 1], 0, 0.1);
    #{ pixels: pixels, label: standing, corner: corner }
}

{
    let model = Sequential([
        Input([16, 16, 1]),
        Conv2D(8, 3, #{ padding: "same", activation: "relu" }),
        Conv2D(16, 3, #{ padding: "same", activation: "relu", name: "last_conv" }),
        GlobalAveragePooling2D(),
        Dense(2),
    ]);
    model.compile(Adam(0.01), SparseCategoricalCrossentropy(#{ from_logits: true }));
    let data = images(1024);
    model.fit(data.pixels, data.label, #{ epochs: 5, verbose: 0 });
    model.save(options.path);
}

let model = load_model(options.path);
let features = model.get_layer("last_conv").output;
let body = Model(model.input, features);
let head = Model(features, model.output);

let heat_map = jit(|pixels| {
    let maps = body.apply(pixels);
    let slopes = value_and_grad(maps, || head.apply(maps).max(1).sum()).grads[0];
    (maps * slopes.mean([1, 2], #{ keepdims: true })).sum(-1).relu()
});

assert_no_leak(20, |round| {
    let data = images(64);
    let by_corner = heat_map.apply(data.pixels).reshape([64, 2, 8, 2, 8]).max([2, 4]).reshape([64, 4]);
    let found = (by_corner.argmax(1) == data.corner).mean().item();
    assert(found > 0.9, `the hottest corner should have the bar, but does in only ${found} of the images`);
});
print("the model looks at the bars");
