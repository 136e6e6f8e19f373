// Two epochs of a workload, for cores.rs. It counts the kernels that run after the line is printed.
import "models" as models;

let workload = args(#{ workload: "mlp" }).workload;
let data = models::make_data(workload);
let model = models::make_model(workload, data, "float32");
let fit = models::fit_options(data, 2);
fit.callbacks = [LambdaCallback(#{ on_epoch_begin: |epoch, logs| print(epoch) })];
model.fit(data.x, data.y, fit);
