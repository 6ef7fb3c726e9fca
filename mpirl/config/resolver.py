"""Builds a run's settings from flags, files and presets, and refuses flags that make no sense."""

from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from mpirl.config.aliases import DividedCount
from mpirl.config.files import NOT_SAVED, PARAMS
from mpirl.config.final_values import FinalValues, merge_layers
from mpirl.config.recipes import TaskOptions, options_from_task
from mpirl.config.sources import Sources, read_sources
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.settings import Settings
from mpirl.settings.conditions import unmet_condition
from mpirl.settings.networks import NETWORK_SOURCES


@dataclass(frozen=True)
class SettingsResolver:
    """An object that works out a run's settings from its flags, files and preset.

    `resolver[name]` is the final value of one setting, per worker.

    A few settings depend on the environment. So a caller reads `env` first, makes the environment,
    and then calls `with_task(...).with_time_limit(...).settings()`.
    """

    flags: Mapping[str, Any]
    sources: Sources
    values: FinalValues

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], ranks: int) -> "SettingsResolver":
        """Read the flags, and the files and preset they name, for a job of so many MPI `ranks`."""
        # The directory is read now, since the user's modules and environments may change it.
        return cls._read(flags, ranks, Path.cwd(), TaskOptions())

    @classmethod
    def _read(
        cls, flags: Mapping[str, Any], ranks: int, directory: Path, task: TaskOptions
    ) -> "SettingsResolver":
        sources = read_sources(flags, ranks, directory, task.options)
        sources = replace(sources, notes=[*task.notes, *sources.notes])
        values = FinalValues(merge_layers(sources.layers), sources.aliases, ranks, directory)
        if values["workers"] < ranks:
            raise UsageError(
                f"{ranks} ranks are more than the run's {values['workers']} workers: "
                "start fewer ranks, or raise --workers in a new run"
            )
        for name in (
            "env_kwargs",
            "eval_env_kwargs",
            "network_kwargs",
            "encoder_kwargs",
            *NETWORK_SOURCES,
        ):
            if name in values.options and NOT_SAVED in repr(values[name]):
                raise UsageError(f"{PARAMS} could not hold all of {name}: pass it again")
        return cls(flags, sources, values)

    def measure_task(self, env: FlatEnv) -> TaskOptions:
        """Return the settings that depend on the task. That may take some random steps in it."""
        return options_from_task(self.sources, self.values, env)

    def with_task(self, task: TaskOptions) -> "SettingsResolver":
        """Return a resolver that also has the settings which were derived from the task."""
        if not task.options:
            return self
        with chdir(self.values.directory):  # from which the flags name their files
            return self._read(self.flags, self.values.ranks, self.values.directory, task)

    def with_time_limit(self, measure: Callable[[], int | None]) -> "SettingsResolver":
        """Return a copy that calls `measure` when a setting needs the episodes' time limit."""
        return replace(self, values=replace(self.values, measure_time_limit=measure))

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def measured(self) -> list[str]:
        """The names of the settings that were derived from the task, now or by a stored run."""
        layers, chosen = self.sources.layers, self.values.options
        now = {name for name, option in layers.task.items() if chosen[name] is option}
        kept = {*self.sources.measured_before} - layers.typed_by_user.keys()
        return sorted((now | kept) & chosen.keys() - {"preset"})

    def path(self, name: str) -> Path | None:
        """Return the value of a setting that names a file or folder, as an absolute path."""
        return self.values.path(name)

    def settings(self) -> Settings:
        """Return the algorithm's settings, with the final value of each."""
        typed, workers = self.sources.layers.typed_by_user, self["workers"]
        values = {}
        for setting in fields(self.sources.algorithm):
            name, value = setting.name, self[setting.name]
            if setting.metadata.get("path") and value is not None:
                value = str(self.path(name))
            if setting.metadata.get("split_over_workers") and name in typed and value % workers:
                raise UsageError(f"{workers} workers cannot share {name}={value} evenly")
            values[name] = value
        settings = self.sources.algorithm(**values)
        self.require_effects(settings)
        return settings

    def require_effects(self, settings: Settings, job: object = None) -> None:
        """Refuse a flag that would have no effect.

        Conditions on the environment are checked only if the run's `job` is given.
        """
        typed = self.sources.layers.typed_by_user
        for setting in fields(settings):
            if setting.name not in typed:
                continue
            condition = unmet_condition(settings, setting, job)
            if condition and not self._asks_for_nothing_new(setting.name):
                flag = typed[setting.name].alias.name
                raise UsageError(f"{flag} has an effect only with {condition.text}")

    def notes(self, settings: Settings) -> list[str]:
        """Return start-up notes on where settings came from, and on counts that were rounded up."""
        notes, layers = list(self.sources.notes), self.sources.layers
        for name, own in layers.variant_defaults.items():
            of_preset = (layers.preset | layers.task)[name]
            has_won = self.values.options[name] is own
            if has_won and (own.alias.name, own.value) != (of_preset.alias.name, of_preset.value):
                notes.append(f"your default {own} replaces the preset's {of_preset}")
        if self.values.options["env_kwargs"] is layers.preset.get("env_kwargs"):
            notes.append(
                f"the preset trains with env_kwargs {settings.env_kwargs}; "
                "--env_kwargs={} trains on the task as it is"
            )
        for setting in fields(settings):
            if unmet_condition(settings, setting):
                continue
            option = self.values.options[setting.name]
            count = option.alias.translate(option.value, self.values)
            if setting.metadata.get("split_over_workers"):  # the stages do this division
                count = DividedCount(setting.name, self[setting.name], settings.workers)
            is_capped = setting.name == "n_test_rollouts" and settings.most_test_rollouts
            if isinstance(count, DividedCount) and count.total % count.parts and not is_capped:
                notes.append(
                    f"{count.name} is rounded up from {count.total} to "
                    f"{count.each * count.parts} ({count.parts} equal parts)"
                )
        return notes

    def _asks_for_nothing_new(self, name: str) -> bool:
        """Tell whether the user's value of a setting is one that another source gives too.

        Such a flag is never refused, because a job that repeats its command must be able to resume.
        """
        layers, value_of = self.sources.layers, self.values.value_of
        typed = value_of(name, layers.typed_by_user[name])
        others = [layers.defaults, layers.preset, layers.task]
        others += [layers.named_run, layers.stored_run, layers.dataset]
        return any(value_of(name, layer[name]) == typed for layer in others if name in layer)
