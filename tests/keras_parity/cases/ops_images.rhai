import "../check" as check;

let recording = load(`${script_dir()}/ops_images.safetensors`);
let x = recording.x;
let kernel = recording.kernel;
check::function(|x| extract_patches(x, 2), recording, "0");
check::function(|x| extract_patches(x, [3, 4]), recording, "1");
check::function(|x| extract_patches(x, 3, 2, 1, "same"), recording, "2");
check::function(|x| extract_patches(x, [2, 3], 1, [3, 1]), recording, "3");
check::function(|x| extract_patches(x, [3, 4], (), 1, "same"), recording, "4");
check::function(|x| extract_patches(x[0], 2, [3, 1]), recording, "5");
check::function(|x| conv(x, kernel), recording, "6");
check::function(|x| conv(x, kernel, [2, 3], "same"), recording, "7");
check::function(|x| conv(x[0], kernel[0], 2), recording, "8");
check::function(|x| conv_transpose(x, kernel, 2, "same"), recording, "9");
check::function(|x| max_pool(x, 2, 2), recording, "10");
check::function(|x| average_pool(x[0], 3, 2, "same"), recording, "11");
check::function(|x| resize(x, [11, 9]), recording, "12");
check::function(|x| resize(x[0], [12, 12], "nearest"), recording, "13");
