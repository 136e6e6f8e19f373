"""Times a square product in true float32 on PyTorch, which on a GPU is cuBLAS. Arguments: size, device."""

import json
import sys
import time

import torch

PRODUCTS = 32


def main() -> None:
    size, device = int(sys.argv[1]), sys.argv[2]
    torch.set_float32_matmul_precision("highest")
    kernels = [torch.nn.init.xavier_uniform_(torch.empty(size, size, device=device)) for _ in range(PRODUCTS)]
    x = torch.randn(size, size, device=device)

    def chain() -> float:
        started, y = time.perf_counter(), x
        for kernel in kernels:
            y = y @ kernel
        y[0, 0].item()
        return time.perf_counter() - started

    print(json.dumps({"seconds": min(chain() for _ in range(5)) / PRODUCTS}))


if __name__ == "__main__":
    main()
