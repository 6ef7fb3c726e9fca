"""Writes ONNX and torch.export files. Each is checked against the policy before it is written."""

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

from mpirl.errors import TrainingError, UsageError, one_line
from mpirl.exporting.parts import ExportPart, export_parts
from mpirl.files import SIGNATURE, Replaceable, require_writable, writing
from mpirl.logger.formats import require_extra
from mpirl.policy.policy import Policy

OPSET = 18
# The largest difference allowed between export and policy, as a fraction of the values' size.
# Runtimes add in other orders; a real fault is far larger.
TOLERANCE = 1e-4
MAX_PARAMETERS = 400_000_000  # an ONNX file ends at 2 GB
_CHECKED_BATCHES = (1, 5, 256)
_LARGEST_BATCH = 2**31 - 1  # torch 2.6 cannot export a slice of an axis that has no bound
_REASON_LENGTH = 300  # characters of an exporter's error, which can fill pages
Runner = Callable[[list[np.ndarray]], np.ndarray]


def export(
    policy: Policy, path: Path, may_replace: Replaceable
) -> list[tuple[Path, ExportPart, float]]:
    """Write a policy in the format that the suffix of `path` names.

    Return, for each file written, its path, its part and its largest difference from the policy.
    """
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
        for part in export_parts(policy):
            target = path.with_suffix(part.suffix + path.suffix)
            require_writable(target, may_replace)
            file = files.enter_context(writing(target, may_replace))
            try:
                data, run = convert(_traced(part), part)
            except Exception as error:  # a user's network may do what the exporters cannot follow
                reason = one_line(error)[:_REASON_LENGTH]
                raise UsageError(f"torch cannot export the policy's network: {reason}") from error
            difference = max(_difference(part, run, size) for size in _CHECKED_BATCHES)
            if not difference <= TOLERANCE:
                raise TrainingError(
                    f"the export's {part.output_noun} differ from the policy's "
                    f"by {difference:.3g}, so {path} was not written"
                )
            file.write(data)
            written.append((target, part, difference))
    return written


def _traced(part: ExportPart) -> ExportedProgram:
    """Trace the module of one exported file with torch.export, for batches of any size."""
    examples = tuple(map(torch.from_numpy, part.example_inputs(2, np.random.default_rng(0))))
    program = torch.export.export(
        part.graph, examples, dynamic_shapes=_dynamic_batch(part), strict=False
    )
    for node in program.graph.nodes:  # they hold the paths of this machine
        node.meta.pop("stack_trace", None)
    return program


def _dynamic_batch(part: ExportPart) -> tuple[Any, ...]:
    """Return the `dynamic_shapes` that leave the first axis of each input free."""
    return (({0: Dim("batch", max=_LARGEST_BATCH)},) * len(part.inputs),)


def _difference(part: ExportPart, run: Runner, batch_size: int) -> float:
    """Return the largest error of an exported file against the policy, on a random batch.

    NaN gives infinity.
    """
    arrays = part.example_inputs(batch_size, np.random.default_rng(batch_size))
    expected = part.expected(arrays)
    exported = run(arrays)
    if expected.shape != exported.shape:
        return np.inf
    return float(np.nan_to_num(part.difference(expected, exported), nan=np.inf, posinf=np.inf))


def _as_program(program: ExportedProgram, part: ExportPart) -> tuple[bytes, Runner]:
    """Return the bytes of a torch.export file, and a function that runs those bytes."""
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda arrays: loaded(*map(torch.from_numpy, arrays)).numpy()


def _as_onnx(program: ExportedProgram, part: ExportPart) -> tuple[bytes, Runner]:
    """Return the bytes of an ONNX file, and a function that runs those bytes."""
    import onnxruntime

    # torch 2.6 cannot convert baddbmm for batches of any size, and ONNX has no such operator.
    sum_of_product = {torch.ops.aten.baddbmm.default: lambda bias, x, weights: bias + x @ weights}
    converted = torch.onnx.export(
        program.run_decompositions(sum_of_product),
        input_names=part.inputs,
        output_names=[part.output],
        dynamic_shapes=_dynamic_batch(part),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model_proto
    model.producer_name = SIGNATURE
    for value in (*model.graph.input, *model.graph.output):  # older exporters make up a name
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda arrays: session.run(None, dict(zip(part.inputs, arrays, strict=True)))[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporters, which warn of their own deprecations and of unused packages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
