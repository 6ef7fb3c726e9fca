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
    hidden: Array | None,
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
def norm(count: int, values: Array, /) -> float: ...
def squash(
    rows: int,
    actions: int,
    low: float,
    high: float,
    head: Array,
    noise: Array,
    action: Array,
    log_prob: Array,
    /,
) -> None: ...
def squash_backward(
    rows: int,
    actions: int,
    low: float,
    high: float,
    head: Array,
    noise: Array,
    action: Array,
    d_action: Array,
    d_log_prob: Array,
    d_head: Array,
    /,
) -> None: ...
def layer_norm(
    rows: int,
    width: int,
    x: Array,
    gain: Array,
    statistics: Array,
    bias: Array,
    y: Array,
    eps: float,
    /,
) -> None: ...
def layer_norm_backward(
    rows: int,
    width: int,
    x: Array,
    gain: Array,
    statistics: Array,
    d_y: Array,
    d_x: Array,
    d_gain: Array,
    d_bias: Array,
    /,
) -> None: ...
