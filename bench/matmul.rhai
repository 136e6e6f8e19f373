// Times square float32 matmuls, and prints a JSON line for each.
import "timing" as timing;

for side in [256, 512, 1024, 1500, 1536, 2048, 4096] {
    let a = random_uniform([side, side]);
    let b = random_uniform([side, side]);
    print(#{ side: side, seconds: timing::best_call(|| a @ b) }.to_json());
}
