"""The sizes of the benchmark's data and models."""

from dataclasses import dataclass

SEED = 0
AUTOENCODER_WIDTHS = (2049, 500, 180, 500, 2049)
AUTOENCODER_DROPOUT_AFTER = (0, 4)  # indices into AUTOENCODER_WIDTHS
RESNET_BLOCKS = ((16, 1), (32, 2), (64, 2))  # filters and stride
SEPARABLE_BLOCKS = ((64, 1), (128, 2), (128, 1), (256, 2))
UNET_FILTERS = (16, 32)  # and twice the last at the bottom
DISCRIMINATOR_FILTERS = (32, 64, 128, 256)
VOCABULARY = 100_000
REBUILD_LAYERS = 100
REBUILD_ROWS = 100
REBUILD_UNITS = 1000


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    train: int
    validation: int
    batch: int
    classes: int = 0  # 0 for regression


SPECS = {
    "cnn": Spec((32, 32, 3), train=6400, validation=1280, batch=128, classes=10),
    "lstm": Spec((12, 205), train=4000, validation=1000, batch=32),
    "autoencoder": Spec((60, 80), train=320, validation=0, batch=32),
    # 25632 samples with a validation split of 0.2.
    "mlp": Spec((256,), train=20505, validation=5127, batch=64, classes=6),
    "tiny": Spec((8,), train=64, validation=0, batch=32, classes=3),
    "resnet": Spec((32, 32, 3), train=1280, validation=0, batch=64, classes=10),
    "separable": Spec((32, 32, 3), train=1280, validation=0, batch=64, classes=10),
    "gru": Spec((50, 32), train=2560, validation=0, batch=64, classes=10),
    "transformer": Spec((64, 128), train=1280, validation=0, batch=32, classes=10),
    "embedding": Spec((20,), train=5120, validation=0, batch=256),
    "wide": Spec((1024,), train=2560, validation=0, batch=256, classes=10),
    "unet": Spec((64, 64, 3), train=160, validation=0, batch=16),
    "conv1d": Spec((256, 32), train=2560, validation=0, batch=64, classes=10),
    "bilstm": Spec((64, 64), train=1280, validation=0, batch=32, classes=10),
    "discriminator": Spec((64, 64, 3), train=640, validation=0, batch=64, classes=10),
    "attention": Spec((1024, 128), train=80, validation=0, batch=4, classes=10),
}
