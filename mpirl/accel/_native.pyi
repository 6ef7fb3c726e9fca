from typing import Any

Array = Any  # contiguous float32, with the buffer protocol
PassShape = tuple[str, tuple[int, ...], int, int, int, int, int]  # see mlp_pass.py
Atoms = tuple[int, int, float, float]  # rows, atoms, the lowest atom, and their spacing

def paths() -> tuple[str, ...]: ...
def saved_values(shape: PassShape, /) -> int: ...
def forward(
    shape: PassShape,
    flat: Array,
    x: Array,
    dropout: Array | None,
    moments: Array | None,
    saved: Array | None,
    y: Array,
    /,
) -> None: ...
def backward(
    shape: PassShape,
    flat: Array,
    x: Array,
    dropout: Array | None,
    moments: Array | None,
    saved: Array,
    d_y: Array,
    d_flat: Array | None,
    varying: int,
    d_x: Array | None,
    /,
) -> None: ...
def unit_weights(shape: PassShape, flat: Array, /) -> None: ...
def mean_return(support: Atoms, logits: Array, mean: Array, slope: Array | None, /) -> None: ...
def cross_entropy(
    support: Atoms, members: int, target: Array, logits: Array, loss: Array, slope: Array | None, /
) -> None: ...
def project(
    support: Atoms, logits: Array, shift: Array, scale: Array, projected: Array, /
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
