// A GRU forecasts a noisy series with two rhythms, six steps ahead. The windows are never copied out.
let options = args(#{ epochs: 30 });
const WINDOW = 32;
const AHEAD = 6;

let time = arange(3000);
let series = (sin(time * 0.26) + 0.5 * sin(time * 0.11) + random_normal([3000], #{ stddev: 0.1 })).expand_dims(1);

// A window that starts at step i is paired with the value AHEAD steps after its end.
let windows = |part, shuffle| timeseries_dataset_from_array(part[..-AHEAD], part[WINDOW + AHEAD - 1..], WINDOW,
    #{ batch_size: 64, shuffle: shuffle });
let test = series[2500..];

let model = Sequential([Input([WINDOW, 1]), GRU(16), Dense(1)]);
model.compile(#{ optimizer: Adam(0.01), loss: "mse", metrics: ["mae"] });
model.fit(windows.call(series[..2000], true), #{
    epochs: options.epochs,
    validation_data: windows.call(series[2000..2500], false),
    callbacks: [EarlyStopping(#{ patience: 3, restore_best_weights: true })],
});

let error = model.evaluate(windows.call(test, false)).mae;
let naive = (test[AHEAD..] - test[..-AHEAD]).abs().mean().item();
print(`mean error ${(error * 100).round() / 100}, against ${(naive * 100).round() / 100} for repeating the last value`);
assert(error < naive / 4, "the forecast should be far better than repeating the last value");
