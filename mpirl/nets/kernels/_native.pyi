from typing import Any

Array = Any  # contiguous float32, with the buffer protocol

def paths() -> tuple[str, ...]: ...
def forward(
    path: str,
    sizes: tuple[int, ...],
    members: int,
    rows: int,
    flat: Array,
    x: Array,
    hidden: Array,
    y: Array,
    /,
) -> None: ...
def backward(
    path: str,
    sizes: tuple[int, ...],
    members: int,
    rows: int,
    flat: Array,
    x: Array,
    hidden: Array,
    d_y: Array,
    d_flat: Array | None,
    d_x: Array | None,
    /,
) -> None: ...
def adam(
    count: int,
    weights: Array,
    gradient: Array,
    mean: Array,
    mean_square: Array,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: float,
    /,
) -> None: ...
