// Times a square float32 product, as gpu_product.py does. A chain of layers keeps allocation out of it.
let options = args(#{ size: 4096 });

const PRODUCTS = 32;

let model = Sequential([Input([options.size])]);
for layer in 0..PRODUCTS { model.add(Dense(options.size, #{ use_bias: false })); }
let x = random_normal([options.size, options.size]);

let best = 1e30;
for round in 0..5 {
    let started = timestamp();
    model.predict(x, #{ batch_size: options.size, verbose: 0 })[0][0].item();
    best = min(best, started.elapsed);
}
print(#{ seconds: best / PRODUCTS }.to_json());
