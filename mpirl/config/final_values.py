"""Decides each setting's final value, by merging defaults, presets, files and flags in order.

Nothing here reads a file or changes an object. `sources.py` fills the layers.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from mpirl.config.aliases import Alias, DividedCount
from mpirl.config.options import OptionValue, Overrides, check_path, check_value
from mpirl.errors import UsageError


@dataclass(frozen=True)
class SourceLayers:
    """The settings given by each source (defaults, preset, files, flags), weakest first."""

    # The defaults of the algorithm's dataclass, and one worker per rank.
    defaults: Overrides = field(default_factory=dict)
    # The preset that was named, or that was made for the environment or for its kind of task.
    preset: Overrides = field(default_factory=dict)
    # What was measured on the task, such as the tolerance of its goals.
    task: Overrides = field(default_factory=dict)
    # The defaults that the user wrote into a copy or subclass, where its preset has a value too.
    variant_defaults: Overrides = field(default_factory=dict)
    # baselines' length of a cycle, if a flag counts in cycles, as --n_batches does.
    implied_cycle: Overrides = field(default_factory=dict)
    # The network sizes and input scaling of the policy in --load_path.
    loaded_policy: Overrides = field(default_factory=dict)
    # What a run passes on that a setting names, as pearl_finetune's --meta_run does.
    named_run: Overrides = field(default_factory=dict)
    # The run that is resumed or forked, and over that a params.json that is given as --config.
    stored_run: Overrides = field(default_factory=dict)
    # No normalization of rewards, if another source gives a value in the rewards' own units.
    implied_units: Overrides = field(default_factory=dict)
    # A --config file that the user wrote.
    config_file: Overrides = field(default_factory=dict)
    # The command line's flags, or the keywords of `mpirl.train`.
    flags: Overrides = field(default_factory=dict)
    # A dataset's environment if the user named none, or the stand-in for --env=none.
    dataset: Overrides = field(default_factory=dict)
    # The name of the preset that was found, for params.json to record.
    preset_name: Overrides = field(default_factory=dict)

    @property
    def typed_by_user(self) -> Overrides:
        """The settings that the user gave for this launch, as flags or in a --config file."""
        return self.config_file | self.flags


def merge_layers(layers: SourceLayers) -> Overrides:
    """Merge the sources of settings: the strongest source that gives a setting decides it."""
    merged: Overrides = {}
    for source in fields(layers):
        merged |= getattr(layers, source.name)
    return merged


@dataclass(frozen=True)
class FinalValues:
    """A lookup of each setting's final value, per worker, once all sources have been merged.

    The winning option is translated from the alias under which it was given, as from a total or
    from `polyak`, when it is read. So `env` can be read before the environment exists, whose time
    limit other settings may need.
    """

    options: Overrides  # the result of `merge_layers`
    aliases: dict[str, Alias]
    ranks: int
    directory: Path  # where the command was started
    measure_time_limit: Callable[[], int | None] = lambda: None

    def __getitem__(self, name: str) -> Any:
        return self.value_of(name, self.options[name])

    def value_of(self, name: str, option: OptionValue) -> Any:
        """Convert a flag's value, given under any alias, into that of the setting `name`."""
        value = option.alias.translate(option.value, self)
        if isinstance(value, DividedCount):
            value = value.each
        return check_value(name, value, self.aliases[name].hint)

    def path(self, name: str) -> Path | None:
        """Return the value of a setting that names a file or folder, as an absolute path."""
        value = self[name]
        if value is None:
            return None
        return Path(os.path.normpath(self.directory / check_path(name, value)))

    @property
    def num_env(self) -> int | None:
        """The number of workers per rank, if it was given as baselines' --num_env."""
        workers = self.options["workers"]
        return workers.value if workers.alias.name == "num_env" else None

    @property
    def time_limit(self) -> int:
        """The steps after which the environment truncates an episode.

        Reading it may play some episodes, to measure it.
        """
        limit = self.measure_time_limit()
        if limit is None:
            raise UsageError(
                "rollout_batch_size, gamma=1-1/T and the baselines preset need an environment "
                "with a time limit: give --cycle_steps and --gamma"
            )
        return limit
