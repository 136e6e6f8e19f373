"""The training workloads: the work in each, its targets, and the peers' settings that can be best on it."""

from dataclasses import dataclass

TORCH = "PyTorch"
TORCH_CPU = "PyTorch, CPU-only build"
TORCH_COMPILED = "PyTorch, compiled"
JAX = "Keras on JAX"
JAX_GROUPED = "Keras on JAX, 32 steps a call"
TENSORFLOW = "Keras on TensorFlow"
TENSORFLOW_GROUPED = "Keras on TensorFlow, 32 steps a call"
TENSORFLOW_XLA = "Keras on TensorFlow, XLA"
CANDLE = "candle"

USUAL = (TORCH, JAX, TENSORFLOW)
LEAN = (TORCH_CPU, CANDLE)
RARELY_BEST = (TORCH_COMPILED, JAX_GROUPED, TENSORFLOW_GROUPED, TENSORFLOW_XLA)
TINY_MODELS = 1000


@dataclass(frozen=True)
class Workload:
    name: str
    gflop: float | None = None  # in an epoch's matrix products, where those are the work
    peers: tuple[str, ...] = USUAL
    floor: float = 1  # with a lower ratio to the fastest peer than this, it has regressed
    speed: float = 2  # the targets: times as fast as the fastest peer,
    avx2_speed: float | None = None  # or this, without AVX-512,
    leanness: float | None = None  # times as lean as the leanest peer,
    launch: float | None = None  # times as soon at the end of the first epoch,
    scaling: float | None = 1.7  # and times as fast on two threads as on one
    epochs: int = 3


def gflop(first: int, rest: int, train: int, validation: int = 0) -> float:
    """From a sample's multiply-adds in the first layer, whose input needs no gradient, and in the others."""
    return 2 * ((2 * first + 3 * rest) * train + (first + rest) * validation) / 1e9


CNN = gflop(1024 * 27 * 16, 1024 * 144 * 16 + 160, 6400, 1280)
LSTM = gflop(12 * 205 * 300, 12 * (3 * 75 * 300 + 75), 4000, 1000)
MLP = gflop(256 * 128, 128 * 64 + 64 * 6, 20505, 5127)
AUTOENCODER = gflop(0, 2 * (4800 * 2049 + 2049 * 500 + 500 * 180), 320)
REBUILD = gflop(1000 * 1000, 0, 0, 100 * 100)
RESNET = gflop(1024 * 27 * 16, 1024 * 288 * 16 + 256 * (144 + 288 + 16) * 32 + 64 * (288 + 576 + 32) * 64, 1280)
SEPARABLE = gflop(256 * 27 * 32, 256 * 32 * 73 + 64 * 64 * 137 + 64 * 128 * 137 + 16 * 128 * 265, 1280)
GRU = gflop(50 * 32 * 384, 50 * 128 * 384, 2560)
TRANSFORMER = gflop(64 * 128 * 384, 64 * 128 * (2 * 64 + 128 + 2 * 512), 1280)
WIDE = gflop(1024 * 2048, 2048 * (2048 + 10), 2560)
UNET = gflop(
    4096 * 27 * 16,
    4096 * 16 * (9 * 64 + 32 + 1) + 1024 * 32 * (9 * 144 + 64) + 256 * 64 * 9 * 96,
    160,
)
CONV1D = gflop(256 * 160 * 64, (128 + 64) * 320 * 64, 2560)
BILSTM = gflop(2 * 64 * 64 * 512, 2 * 64 * 128 * 512, 1280)
DISCRIMINATOR = gflop(1024 * 48 * 32, 3 * 256 * 512 * 64 + 4096 * 10, 640)
ATTENTION = gflop(1024 * 128 * 384, 1024 * 128 * (2 * 1024 + 128 + 2 * 512), 80)

# The floors are about two thirds of the lowest ratio that each has had, on AVX2 or on AVX-512.
WORKLOADS = [
    Workload("cnn", CNN, (TORCH, TENSORFLOW, *LEAN), floor=1.4, speed=4, avx2_speed=3, leanness=3),
    Workload("lstm", LSTM, USUAL + LEAN, floor=1.7, speed=4, avx2_speed=3, leanness=5),
    Workload("mlp", MLP, (TORCH, JAX_GROUPED, *LEAN), speed=4, avx2_speed=3, leanness=8, launch=25, epochs=8),
    Workload("autoencoder", AUTOENCODER, USUAL + LEAN, floor=1.4, speed=4, avx2_speed=3, leanness=2, scaling=None),
    Workload("rebuild", REBUILD, (TORCH, JAX, *LEAN), floor=2.2, speed=10, avx2_speed=3, leanness=10),
    Workload("tiny", None, USUAL + LEAN, floor=0.3, speed=1, leanness=10, scaling=None, epochs=2),
    Workload("resnet", RESNET, floor=1.3),
    Workload("separable", SEPARABLE),
    Workload("gru", GRU, floor=1.6),
    Workload("transformer", TRANSFORMER, floor=0.9),
    Workload("embedding", scaling=None),
    Workload("wide", WIDE, floor=0.75),
    Workload("unet", UNET),
    Workload("conv1d", CONV1D),
    Workload("bilstm", BILSTM, floor=0.8),
    Workload("discriminator", DISCRIMINATOR, floor=0.8),
    Workload("attention", ATTENTION, floor=0.8),
]
