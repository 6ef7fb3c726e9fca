"""Settings: the typed, frozen dataclasses from which flags, keywords and `params.json` derive.

An algorithm's class combines named groups of settings by inheriting from each of them, and a run
reads all of them from one flat object, as in `settings.gamma`. This package only declares
settings. `mpirl.config` works out their values.
"""

from mpirl.settings.conditions import Condition
from mpirl.settings.declaration import RunOf, SettingsGroup, default_of, setting
from mpirl.settings.ranges import (
    MAX_COUNT,
    BatchSize,
    Count,
    Layers,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Share,
    TwoOrMore,
    Width,
)
from mpirl.settings.run import STAND_IN, STEPPING, Settings

__all__ = [
    "MAX_COUNT",
    "STAND_IN",
    "STEPPING",
    "BatchSize",
    "Condition",
    "Count",
    "Layers",
    "NonNegative",
    "Positive",
    "PositiveCount",
    "PositiveShare",
    "RunOf",
    "Settings",
    "SettingsGroup",
    "Share",
    "TwoOrMore",
    "Width",
    "default_of",
    "setting",
]
