"""The params.json of a stored run as a source of settings, for a resume, a fork or --config."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from mpirl.config.aliases import Alias, RunValues, total_of
from mpirl.config.files import PARAMS, RECORD_KEYS, read_config, with_newer_settings
from mpirl.config.options import (
    OptionValue,
    Overrides,
    check_options,
    check_path,
    check_value,
    literal,
)
from mpirl.envs.making import env_name
from mpirl.errors import UsageError
from mpirl.settings import STAND_IN, Settings

# The settings that a launch does not pass on to the next launch, and a run not to another run.
_OF_ONE_LAUNCH = ("config", "log_path", "resume", "play", "max_seconds")
_OF_ONE_RUN = (*_OF_ONE_LAUNCH, "init_from", "save_path")


@dataclass(frozen=True)
class ParamsFile:
    """The entries of a stored run's params.json that it passes on to a new launch."""

    path: Path
    options: dict[str, Any]
    is_of_same_algorithm: bool = True  # as the new launch
    is_resumed: bool = False

    def was_made_with(self, alg: str, preset: str) -> bool:
        """Tell whether mpirl wrote this file, for a run with this algorithm and preset."""
        made_with = self.options.get("alg"), self.options.get("preset")
        return "format_version" in self.options and made_with == (alg, preset)

    def has_task_of(self, asked: Mapping[str, Any]) -> bool:
        """Tell whether a launch with the flags `asked` keeps the stored run's task."""
        if self.is_resumed:
            return True  # or it will be refused
        env, kwargs = self.options.get("env"), self.options.get("env_kwargs")
        is_same_env = "env" not in asked or env_name(asked["env"]) == env
        return is_same_env and repr(literal(asked.get("env_kwargs", kwargs))) == repr(kwargs)

    def for_algorithm(self, alg: str, aliases: dict[str, Alias]) -> "ParamsFile":
        """Return the stored run's settings that apply to `alg`, which may be another algorithm."""
        if self.options.get("alg", alg) == alg:
            return self
        unknown = self.options.keys() - {*aliases, *RECORD_KEYS}
        options = _without(self.options, {*unknown, "preset"})
        return replace(self, options=options, is_of_same_algorithm=False)

    def layer(self, algorithm: type[Settings], aliases: dict[str, Alias]) -> Overrides:
        """Return a stored run's settings, checked and ready to merge with the other sources.

        On another number of workers, the counts per worker change so that their totals stay.
        """
        layer = self._checked(aliases)
        if "workers" not in self.options:
            return layer
        workers = layer["workers"].value
        for name, total_name in self._counts_per_worker(algorithm):
            layer[name] = _keeping_total(layer[name], workers, aliases[total_name])
        if self.options.get("from_num_env"):  # flags must count per rank, as they did in that run
            num_env = check_value("from_num_env", self.options["from_num_env"], int)
            alias = replace(aliases["num_env"], translate=lambda *_: workers)
            layer["workers"] = OptionValue(alias, num_env)
        return layer

    def notes(self, algorithm: type[Settings], aliases: dict[str, Alias]) -> Iterator[str]:
        """Yield a note for each total in params.json that was edited, since that has no effect."""
        recorded = self.options.get("totals")
        if "workers" not in self.options or not isinstance(recorded, dict):
            return
        layer = self._checked(aliases)
        for name, total_name in self._counts_per_worker(algorithm):
            total = total_of(name, layer[name].value, layer["workers"].value)
            if recorded.get(total_name, total) != total:
                yield f"{self.path}: {name} counts, and totals.{total_name} does not"

    def _checked(self, aliases: dict[str, Alias]) -> Overrides:
        options = _without(self.options, RECORD_KEYS)
        if self.is_of_same_algorithm:
            options = {
                k: v for k, v in with_newer_settings(options).items() if k in aliases
            } | options
        return check_options(options, aliases, str(self.path))

    def _counts_per_worker(self, algorithm: type[Settings]) -> Iterator[tuple[str, str]]:
        """Yield the name of each stored setting that counts per worker, and that of its total."""
        for setting in fields(algorithm):
            if setting.metadata.get("total") and setting.name in self.options:
                yield setting.name, setting.metadata["total"]


def params_as_config(path: Path, params: dict[str, Any]) -> ParamsFile:
    """Return what a params.json passes on when it is given as --config, to repeat its run."""
    return ParamsFile(path, _without(params, _OF_ONE_RUN))


def earlier_run(asked: Mapping[str, Any]) -> ParamsFile | None:
    """Read the settings of the run that the flags `asked` resume or else fork, if there is one."""
    if check_value("resume", asked.get("resume", False), bool):
        folder = asked.get("log_path") or os.environ.get("OPENAI_LOGDIR")
        if not folder:
            raise UsageError("resume needs log_path, the folder of the run")
        path = check_path("log_path", folder) / PARAMS
        if os.path.exists(path):
            params = read_config(path)
            if "format_version" not in params:
                raise UsageError(f"{path.parent} is no mpirl run, so it cannot be resumed")
            return ParamsFile(path, _without(params, _OF_ONE_LAUNCH), is_resumed=True)
    if asked.get("init_from") is None:
        return None
    path = check_path("init_from", asked["init_from"]) / PARAMS
    params = _without(read_config(path), (*_OF_ONE_RUN, "load_path", "totals"))
    if params.get("env") == STAND_IN:
        params = _without(params, ("env", "env_kwargs", "n_test_rollouts", "max_test_steps"))
    same_task = asked.get("env", params.get("env")) == params.get("env")
    if same_task and "env_kwargs" not in asked and "start_steps" in params:
        params["start_steps"] = 0  # the fork keeps the buffers, so it needs no second warm-up
    return ParamsFile(path, params)


def _keeping_total(option: OptionValue, stored_workers: int, total_alias: Alias) -> OptionValue:
    """Make a stored per-worker setting rescale with the number of workers, keeping its total."""

    def translate(value: Any, run: RunValues) -> Any:
        if run["workers"] == stored_workers:
            return value  # exactly, which a rate would not be after a detour over its total
        return total_alias.translate(total_of(option.alias.name, value, stored_workers), run)

    return OptionValue(replace(option.alias, translate=translate), option.value)


def _without(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
