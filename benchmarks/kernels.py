"""The share of a core's peak arithmetic that the C kernels reach, in float32. It needs gcc.

The work is a forward and a backward pass of SAC's two critics. The kernels skip products with a
zero, so the share counts only the others.
"""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch

from mpirl.accel import native, usable_isas
from mpirl.accel.mlp_pass import PassShape
from mpirl.nets.mlp import MLP

SIZES, MEMBERS, ROWS = (23, 256, 256, 1), 2, 256
SUMS, ROUNDS = 10, 100_000  # enough independent sums to hide the latency of a multiply-add
PEAK_LOOP = """
typedef float Vector __attribute__((vector_size(4 * LANES)));
float multiply_and_add(float factor) {
    Vector sums[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = (Vector){0} + (float)i;
    for (int round = 0; round < ROUNDS; round++)
        _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
    Vector total = {0};
    for (int i = 0; i < SUMS; i++) total += sums[i];
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += total[lane];
    return sum;
}
"""


def best_seconds(work: Callable[[], object]) -> float:
    def seconds() -> float:
        began = time.thread_time()
        work()
        return time.thread_time() - began

    return min(seconds() for _ in range(200))


def peak_flops(lanes: int) -> float:
    """Return the rate of multiplications and additions on values that stay in registers."""
    constants = [f"-DLANES={lanes}", f"-DSUMS={SUMS}", f"-DROUNDS={ROUNDS}"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-O3", "-march=native", "-shared", "-o", f"{folder}/peak.so", "-xc", "-"]
        subprocess.run([*command, *constants], input=PEAK_LOOP, text=True, check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").multiply_and_add
    return 2 * lanes * SUMS * ROUNDS / best_seconds(lambda: loop(ctypes.c_float(0.5)))


def count_flops(critics: MLP, x: torch.Tensor) -> tuple[int, int]:
    """Return the arithmetic of both passes: all of it, and that without a factor of zero."""
    dense = done = 0
    for index, (weights, bias) in enumerate(critics.layers()):
        x = x.expand(MEMBERS, -1, -1)
        y = x @ weights + bias
        y = y.relu() if y.shape[-1] > 1 else y
        # The forward pass and the weights' gradient skip the inputs' zeros. The inputs' gradient,
        # which the first layer does not need, skips those of the outputs.
        dense += 2 * (3 if index else 2) * x.numel() * y.shape[-1]
        done += 4 * int(x.count_nonzero()) * y.shape[-1]
        done += 2 * int(y.count_nonzero()) * x.shape[-1] if index else 0
        x = y
    return dense, done


def main() -> None:
    rng = np.random.default_rng(0)
    critics, x = MLP(SIZES, MEMBERS, rng), rng.standard_normal((ROWS, SIZES[0]), np.float32)
    flat, y = critics.flat.detach().numpy(), np.empty((MEMBERS, ROWS), np.float32)
    dense, done = count_flops(critics, torch.from_numpy(x))
    for isa, lanes in zip(usable_isas(), (8, 16), strict=False):
        shape = PassShape(isa, SIZES, MEMBERS, ROWS)
        saved = torch.empty(MEMBERS * native.saved_values(shape)).numpy()
        arrays, d_flat = (shape, flat, x, None, None, saved), np.empty_like(flat)

        def both_passes(arrays=arrays, d_flat=d_flat) -> None:
            native.forward(*arrays, y)
            native.backward(*arrays, y, d_flat, 0, None)

        seconds, peak = best_seconds(both_passes), peak_flops(lanes)
        rate = done / seconds
        print(f"{isa}: the peak is {peak / 1e9:.0f} GFLOP/s, and the kernels do {rate / 1e9:.0f}.")
        print(f"That is {rate / peak:.0%}. Dense products would need {dense / seconds / peak:.0%}.")


if __name__ == "__main__":
    main()
