"""ONNX and torch.export files. Each is run against the policy before it is written."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from mpirl.errors import TrainingError, UsageError
from mpirl.exporting.parts import Part, parts_of
from mpirl.files import writing
from mpirl.logger.formats import require_extra
from mpirl.nets.policy import Policy

OPSET = 18
# Of an action's largest bound. Runtimes add in other orders; a real fault is far larger.
TOLERANCE = 1e-4
MAX_PARAMETERS = 400_000_000  # an ONNX file ends at 2 GB
_CHECKED_BATCHES = (1, 5, 256)
Runner = Callable[[list[np.ndarray]], np.ndarray]


def export(policy: Policy, path: Path) -> list[tuple[Path, Part, float]]:
    """Write the format that the suffix names. Returns each file with its largest difference."""
    convert = {".onnx": _as_onnx, ".pt2": _as_program}.get(path.suffix.lower())
    if convert is None:
        raise UsageError(f"cannot export as {path.name}: use .onnx, or .pt2 for torch.export")
    if convert is _as_onnx:
        for package in ("onnx", "onnxscript", "onnxruntime"):
            require_extra(package, "an ONNX file", "onnx")
    if sum(weights.numel() for weights in policy.networks.parameters()) > MAX_PARAMETERS:
        raise UsageError(f"a policy of more than {MAX_PARAMETERS:,} weights cannot be exported")
    written = []
    with ExitStack() as files, _quietly():  # so that all parts are written, or none
        for part in parts_of(policy):
            target = path.with_suffix(part.suffix + path.suffix)
            file = files.enter_context(writing(target))
            data, run = convert(_traced(part), part)
            difference = max(_difference(part, run, size) for size in _CHECKED_BATCHES)
            if not difference <= TOLERANCE:
                raise TrainingError(
                    f"the export's {part.gives} differ from the policy's by {difference:.3g}, "
                    f"so {path} was not written"
                )
            file.write(data)
            written.append((target, part, difference))
    return written


def _traced(part: Part) -> ExportedProgram:
    examples = tuple(map(torch.from_numpy, part.probe(2, np.random.default_rng(0))))
    program = torch.export.export(
        part.graph, examples, dynamic_shapes=_any_batch(part), strict=False
    )
    for node in program.graph.nodes:  # they hold the paths of this machine
        node.meta.pop("stack_trace", None)
    return program


def _any_batch(part: Part) -> tuple[Any, ...]:
    return (({0: Dim("batch")},) * len(part.inputs),)


def _difference(part: Part, run: Runner, batch_size: int) -> float:
    arrays = part.probe(batch_size, np.random.default_rng(batch_size))
    ours, theirs = part.expected(arrays), run(arrays)
    difference = part.difference(ours, theirs) if ours.shape == theirs.shape else np.inf
    return float(np.nan_to_num(difference, nan=np.inf, posinf=np.inf))


def _as_program(program: ExportedProgram, part: Part) -> tuple[bytes, Runner]:
    torch.export.save(program, buffer := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda arrays: loaded(*map(torch.from_numpy, arrays)).numpy()


def _as_onnx(program: ExportedProgram, part: Part) -> tuple[bytes, Runner]:
    import onnxruntime

    converted = torch.onnx.export(
        program,
        input_names=part.inputs,
        output_names=[part.output],
        dynamic_shapes=_any_batch(part),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    data = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda arrays: session.run(None, dict(zip(part.inputs, arrays, strict=True)))[0]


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
