// Times a step on a million-row embedding, and prints a JSON line for each optimizer.
import "timing" as timing;

let ids = random_int([6400, 20], 0, 1000000);
let y = random_uniform([6400, 1]);
for optimizer in [["SGD", SGD(0.1)], ["lazy Adam", Adam(0.001, #{ lazy: true })]] {
    let table = Embedding(1000000, 64);
    let model = Sequential([Input([20], #{ dtype: "int32" }), table, GlobalAveragePooling1D(), Dense(1)]);
    model.compile(optimizer[1], "mse");
    print(#{
        name: optimizer[0],
        seconds: timing::best_epoch(model, ids, y, 64) / 100,
        workspace: model.plan(ids, y, #{ batch_size: 64 }).workspace,
    }.to_json());
}
