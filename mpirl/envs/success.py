"""Defines when an episode counts as a success, for every part of mpirl.

An episode succeeded if the `info` of its last step says so. If that step says nothing, the episode
failed, provided that the task ever reports success. A task that never does has no success rate.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

SUCCESS_KEYS = ("is_success", "success")


def reported_success(info: Mapping[str, Any]) -> float | None:
    """Return what one step's `info` says about success, or None if it holds no such number."""
    for key in SUCCESS_KEYS:
        if key in info:
            value = np.asarray(info[key])
            if value.size == 1 and value.dtype.kind in "biuf":
                return float(value.item())
    return None
