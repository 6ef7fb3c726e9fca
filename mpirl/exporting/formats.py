"""ONNX and torch.export files. Each is run against the policy before it is written."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from mpirl.envs.actions import ActionChoice
from mpirl.envs.spaces import Leaf
from mpirl.errors import TrainingError, UsageError
from mpirl.exporting.graph import PolicyGraph, input_name, output_name
from mpirl.exporting.probes import probe_arrays
from mpirl.files import writing
from mpirl.logger.formats import require_extra
from mpirl.nets.policy import Policy

OPSET = 18
# Of an action's largest bound. Runtimes add in other orders; a real fault is far larger.
TOLERANCE = 1e-4
MAX_PARAMETERS = 400_000_000  # an ONNX file ends at 2 GB
_CHECKED_BATCHES = (1, 5, 256)
Leaves = tuple[Leaf, ...]
Runner = Callable[[list[np.ndarray]], np.ndarray]


def export(policy: Policy, path: Path) -> float:
    """Write the format that the suffix names. Returns the largest difference from the policy."""
    convert = {".onnx": _as_onnx, ".pt2": _as_program}.get(path.suffix.lower())
    if convert is None:
        raise UsageError(f"cannot export as {path.name}: use .onnx, or .pt2 for torch.export")
    if convert is _as_onnx:
        for package in ("onnx", "onnxscript", "onnxruntime"):
            require_extra(package, "an ONNX file", "onnx")
    if sum(weights.numel() for weights in policy.actor.parameters()) > MAX_PARAMETERS:
        raise UsageError(f"an actor of more than {MAX_PARAMETERS:,} weights cannot be exported")
    leaves = policy.normalizer.layout.leaves
    with writing(path) as file, _quietly():
        examples = tuple(map(torch.from_numpy, probe_arrays(policy, 2)))
        program = torch.export.export(
            PolicyGraph(policy), examples, dynamic_shapes=_any_batch(leaves), strict=False
        )
        for node in program.graph.nodes:  # they hold the paths of this machine
            node.meta.pop("stack_trace", None)
        data, run = convert(program, leaves)
        difference = max(_difference(policy, run, size) for size in _CHECKED_BATCHES)
        largest = np.abs(
            policy.actions.to_env(np.outer([-1, 1], np.ones(policy.actions.size)))
        ).max()
        if not difference <= TOLERANCE * largest:
            raise TrainingError(
                f"the export's actions differ from the policy's by {difference:.3g}, "
                f"so {path} was not written"
            )
        file.write(data)
    return difference


def _any_batch(leaves: Leaves) -> tuple[Any, ...]:
    return (({0: Dim("batch")},) * len(leaves),)


def _difference(policy: Policy, run: Runner, batch_size: int) -> float:
    arrays = probe_arrays(policy, batch_size)
    ours, theirs = policy(policy.normalizer.layout.nest(arrays)), run(arrays)
    differences = np.abs(ours - theirs) if ours.shape == theirs.shape else np.array(np.inf)
    if isinstance(policy.actions, ActionChoice):  # rounding may tip a near tie
        return float(max(int(np.count_nonzero(differences)) - batch_size // 100, 0))
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max())


def _as_program(program: ExportedProgram, leaves: Leaves) -> tuple[bytes, Runner]:
    torch.export.save(program, buffer := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda arrays: loaded(*map(torch.from_numpy, arrays)).numpy()


def _as_onnx(program: ExportedProgram, leaves: Leaves) -> tuple[bytes, Runner]:
    import onnxruntime

    names = [input_name(leaf) for leaf in leaves]
    converted = torch.onnx.export(
        program,
        input_names=names,
        output_names=[output_name(leaves)],
        dynamic_shapes=_any_batch(leaves),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    data = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own deprecations, and of packages that a policy does not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
