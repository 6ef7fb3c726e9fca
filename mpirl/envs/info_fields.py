"""Stores the fields of `info` that `compute_reward` reads as numbers, for goal relabelling."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mpirl.errors import UsageError

Info = dict[str, Any]


class WatchedInfo(Info):
    """A step's `info` dict that records which of its keys are looked up."""

    def __init__(self, info: Info, asked: set[str]) -> None:
        super().__init__(info)
        self._asked = asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        """Look a key up as `dict.get` does, and note that it was asked for."""
        return self[key] if key in self else default  # noqa: SIM401


def _keys_of_numbers(infos: Sequence[Info]) -> list[str]:
    """List the keys under which every one of `infos` holds a single number."""
    number = int | float | np.number | np.bool_
    return [key for key in infos[0] if all(isinstance(info.get(key), number) for info in infos)]


class InfoFields:
    """Converts between a step's `info` and the row of numbers that a replay buffer stores.

    The row holds the `asked` keys, in the shapes that they have in `examples`. NaN stands for a
    field that a step did not report.
    """

    def __init__(self, asked: Collection[str], examples: Sequence[Info]) -> None:
        # A function that reads one field may read others in a rarer branch: keep every number.
        numbers = _keys_of_numbers(examples) if asked else []
        self.asked = set(asked)
        self._blanks: dict[str, np.ndarray] = {}
        for key in sorted({*asked, *numbers}):
            seen = np.asarray(next((info[key] for info in examples if key in info), 0.0))
            if seen.dtype.kind not in "biuf":
                raise UsageError(f"hindsight needs info[{key!r}], which must hold numbers")
            self._blanks[key] = np.zeros_like(seen)
        self.size = sum(blank.size for blank in self._blanks.values())

    def encode(self, info: Info) -> np.ndarray:
        """Return the stored fields of one `info` as a float32 row, shape [size]."""
        parts = [
            np.ravel(info[key]) if key in info else np.full(blank.size, np.nan)
            for key, blank in self._blanks.items()
        ]
        return np.concatenate([np.zeros(0), *parts], dtype=np.float32)

    def decode(self, rows: np.ndarray) -> Info:
        """Turn a stored row of numbers into an `info`, or several rows into a dict of arrays."""
        info = {}
        start = 0
        for key, blank in self._blanks.items():
            values = rows[..., start : start + blank.size].reshape(rows.shape[:-1] + blank.shape)
            start += blank.size
            if not np.isnan(values).any():
                typed = values.astype(blank.dtype)  # but what started as 0 may go on as 0.5
                info[key] = (typed if (typed == values).all() else values)[()]
        return info
