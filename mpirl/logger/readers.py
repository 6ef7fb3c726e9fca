"""Reads logs back as pandas frames, also while a run is still writing them."""

import codecs
import io
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mpirl.errors import UsageError
from mpirl.logger import csv_text
from mpirl.logger.events import read_events
from mpirl.logger.formats import require_extra

if TYPE_CHECKING:
    from pandas import DataFrame


def read_csv(fname: str | os.PathLike[str]) -> "DataFrame":
    """Return the rows of a `progress.csv` or of a monitor file as a pandas frame."""
    require_extra("pandas", "read_csv")
    import pandas as pd

    with Path(fname).open("rb") as file:
        if file.peek(4).removeprefix(codecs.BOM_UTF8).startswith(b"#"):
            file.readline()  # a monitor file's comment
        data = b"".join(csv_text.whole_records(file))
    return pd.read_csv(io.BytesIO(data)) if data else pd.DataFrame()


def read_json(fname: str | os.PathLike[str]) -> "DataFrame":
    """Return the rows of a `progress.json` as a pandas frame."""
    require_extra("pandas", "read_json")
    import pandas as pd

    with Path(fname).open("rb") as file:
        return pd.DataFrame([json.loads(line) for line in file if line.endswith(b"\n")])


def read_tb(path: str | os.PathLike[str]) -> "DataFrame":
    """Return the scalars of a TensorBoard event file, or of a folder of them, as a pandas frame.

    It has a row for each step that was logged, in order.
    """
    require_extra("pandas", "read_tb")
    require_extra("tensorboard", "read_tb")
    import pandas as pd

    files = sorted(Path(path).glob("events.*")) if Path(path).is_dir() else [Path(path)]
    if not files:
        raise UsageError(f"{path} holds no event files")
    steps: dict[int, dict[str, float]] = {}
    for file in files:
        for event in read_events(file):
            for scalar in event.summary.value:
                if scalar.HasField("simple_value"):
                    steps.setdefault(event.step, {})[scalar.tag] = scalar.simple_value
    return pd.DataFrame([steps[step] for step in sorted(steps)]).sort_index(axis="columns")
