"""Gives a variant, a user's copy or subclass of a built-in algorithm, the original's presets.

A comparison with the original is fair only if both have the same recipe. But what the user wrote
into the variant is the point of the comparison, so a default of theirs wins over the preset.
"""

import inspect
from dataclasses import fields

from mpirl.algorithms import find_algorithm
from mpirl.config.options import Overrides
from mpirl.settings import Settings, default_of


def applicable_options(preset: Overrides, algorithm: type[Settings]) -> Overrides:
    """Return a preset's options without those for settings that `algorithm` does not have."""
    names = {setting.name for setting in fields(algorithm)}
    return {name: option for name, option in preset.items() if {name, *option.alias.reads} <= names}


def defaults_chosen_by_user(algorithm: type[Settings], origin: str) -> set[str]:
    """Return the settings whose default the user wrote into a variant of the algorithm `origin`.

    In a subclass, that is every default that it states. In a copy, it is every one that was added
    or edited.
    """
    _, original = find_algorithm(origin)
    copied_defaults = {
        setting.name: default_of(setting)
        for setting in fields(original)
        if _declaring_class(original, setting.name).__module__.startswith("mpirl.algorithms.")
    }
    # The class with the line `based_on = ...` came from a copy, and so did its bases.
    copied_classes = next(cls for cls in algorithm.__mro__ if "based_on" in vars(cls)).__mro__
    chosen = set()
    for setting in fields(algorithm):
        owner = _declaring_class(algorithm, setting.name)
        is_as_copied = (
            owner in copied_classes
            and setting.name in copied_defaults
            and default_of(setting) == copied_defaults[setting.name]
        )
        if not (owner.__module__.startswith("mpirl.") or is_as_copied):
            chosen.add(setting.name)
    return chosen


def _declaring_class(algorithm: type[Settings], name: str) -> type:
    """Return the class whose body gives a setting the default that it has in `algorithm`."""
    return next(cls for cls in algorithm.__mro__ if name in inspect.get_annotations(cls))
