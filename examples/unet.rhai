// A U-Net labels each pixel of a noisy picture as background, disc or square, and is judged by its mean IoU.
let options = args(#{ epochs: 16 });
const SIDE = 24;

// The two shapes are equally bright, so only their outlines tell them apart.
fn pictures(count, side) {
    let distances = |low, high| {
        let grid = meshgrid(arange(side), arange(side));
        grid.map(|axis| (axis - random_uniform([count, 1, 1], low, high)).abs())
    };
    let to_disc = distances.call(4, side - 4);
    let to_square = distances.call(4, side - 4);
    let is_disc = to_disc[0].square() + to_disc[1].square() < 25;
    let is_square = maximum(to_square[0], to_square[1]) < 3;
    let masks = where(is_square, 2, is_disc.astype("int32"));
    let images = (masks > 0) + random_normal(masks.shape, 0, 0.2);
    dataset(images.expand_dims(-1), masks, #{ batch_size: 16, shuffle: true })
}

fn block(filters) {
    let convolution = || Conv2D(filters, 3, #{ padding: "same", activation: "relu" });
    Sequential([convolution.call(), convolution.call()])
}

let input = Input([SIDE, SIDE, 1]);
let x = input;
let skipped = [];
for filters in [8, 16] {
    x = block(filters).apply(x);
    skipped.push(x);
    x = MaxPooling2D().apply(x);
}
x = block(32).apply(x);
for filters in [16, 8] {
    x = Conv2DTranspose(filters, 2, 2).apply(x);
    x = block(filters).apply(Concatenate().apply([x, skipped.pop()]));
}
let model = Model(input, Conv2D(3, 1, #{ activation: "softmax" }).apply(x));
model.compile(#{
    optimizer: Adam(CosineDecay(0.005, options.epochs * 30)),
    loss: "sparse_categorical_crossentropy",
    metrics: [MeanIoU(3, #{ sparse_y_pred: false, name: "iou" })],
});

// A picture and its mask have to be flipped together.
let training = pictures(480, SIDE).map(|images, masks| {
    let flips = random_uniform([images.len(), 1, 1]) < 0.5;
    [where(flips.expand_dims(-1), images.flip(2), images), where(flips, masks.flip(2), masks)]
});
let history = model.fit(training, #{ epochs: options.epochs, validation_data: pictures(96, SIDE) });
print(`held-out mean IoU: ${history.val_iou[-1]}`);
assert(history.val_iou[-1] > 0.8, "the model should have learned the shapes");
