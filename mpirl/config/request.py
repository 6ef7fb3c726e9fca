"""Merges defaults < a preset < an earlier run < a config file < flags into the run's settings."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from mpirl.algorithms import find_algorithm
from mpirl.config.files import NOT_SAVED, PARAMS, RECORD_KEYS, find_preset, read_config
from mpirl.config.options import Given, Layer, check_options, check_value
from mpirl.config.spellings import (
    IMPLIED_CYCLE,
    SHARED_BY_NUM_ENV,
    Context,
    spellings_of,
    totalled,
)
from mpirl.datasets.files import read_header
from mpirl.engine.job import Job
from mpirl.envs.making import env_name
from mpirl.errors import UsageError
from mpirl.policy.loading import load_policy
from mpirl.settings import STAND_IN, Settings
from mpirl.settings.conditions import unmet_condition

# What a params.json says of one launch, or of one run, and does not pass on to the next.
_OF_ONE_LAUNCH = ("config", "log_path", "resume", "play", "max_seconds")
_OF_ONE_RUN = (*_OF_ONE_LAUNCH, "init_from", "save_path")


def _path(name: str, value: Any) -> Path:
    if not (text := check_value(name, value, str)):
        raise UsageError(f"{name} is empty")
    return Path(os.path.expanduser(text))


class Request:
    """What the user asked for. `request[name]` is a setting's final value, per worker."""

    def __init__(self, flags: Mapping[str, Any], ranks: int) -> None:
        self.ranks, self.notes = ranks, list[str]()
        self._directory = os.getcwd()  # the user's modules and environments may change it
        self._time_limit: int | None = None
        self._values: dict[str, Any] = {}

        config_path = flags.get("config")
        config = {} if config_path is None else read_config(_path("config", config_path))
        if "format_version" in config:
            config = _without(config, _OF_ONE_RUN)
        asked = {**config, **flags}
        earlier_path, earlier = _earlier_run(asked)

        if asked.get("alg") == "trpo_mpi":
            flags, config = (
                _as_total(flags),
                config if "format_version" in config else _as_total(config),
            )

        alg, self.algorithm = find_algorithm(asked.get("alg", earlier.get("alg", Settings.alg)))
        self._spellings = spellings_of(self.algorithm)
        if earlier.get("alg", alg) != alg:  # whatever the two algorithms share carries over
            known = {*self._spellings, *RECORD_KEYS} - {"preset"}
            earlier = {name: value for name, value in earlier.items() if name in known}
        from_config = self._file_layer(config, config_path)
        from_flags = check_options({**flags, "alg": alg}, self._spellings)
        stored = self._file_layer(earlier, earlier_path)
        if "format_version" in config:
            stored, self._typed = stored | from_config, from_flags
        else:
            self._typed = from_config | from_flags
        chosen = stored | self._typed

        self._given = self._defaults() | chosen
        lent, task = {} if earlier else self._lent(), self._task_of_dataset(chosen)
        chosen = lent | chosen | task
        self._given |= chosen
        preset, recipe = find_preset(alg, env_name(self["env"]), self["preset"])
        self._values["preset"] = preset
        # A setting that is newer than a run keeps its default, whatever the preset says today.
        recorded = (file for file in (earlier, config) if "format_version" in file)
        if any((file.get("alg"), file.get("preset")) == (alg, preset) for file in recorded):
            recipe = {}
        from_preset = check_options(recipe, self._spellings, f"preset {preset}")
        self._given |= from_preset
        self._not_typed = self._defaults(), from_preset, lent, stored, task
        for given in self._typed.values():
            self._given |= check_options(
                IMPLIED_CYCLE.get(given.spelling.name, {}), self._spellings
            )
        if not earlier and (policy_path := self.path("load_path")):
            shapes = _settings_of_policy(policy_path).items()
            self._given |= check_options(
                {k: v for k, v in shapes if k in self._given}, self._spellings
            )
        self._given |= chosen

        if self["workers"] < ranks:
            raise UsageError(
                f"{ranks} ranks are more than the run's {self['workers']} workers: "
                "start fewer ranks, or raise --workers in a new run"
            )
        for name in ("env_kwargs", "eval_env_kwargs"):
            if NOT_SAVED in repr(self[name]):
                raise UsageError(f"{PARAMS} could not hold all of {name}: pass it again")

    def settings(self, time_limit: int | None) -> Settings:
        self._time_limit = time_limit
        values = {setting.name: self[setting.name] for setting in fields(self.algorithm)}
        paths = (setting.name for setting in fields(self.algorithm) if setting.metadata.get("path"))
        values.update({name: str(path) for name in paths if (path := self.path(name))})
        for name in (
            s.name for s in fields(self.algorithm) if s.metadata.get("split_over_workers")
        ):
            workers = values["workers"]
            if name in self._typed and values[name] % workers:
                raise UsageError(f"{workers} workers cannot share {name}={values[name]} evenly")
            self.divide(name, values[name], workers)  # for its note; the stages round up
        settings = self.algorithm(**values)
        self.require_effects(settings)
        return settings

    def require_effects(self, settings: Settings, job: Job | None = None) -> None:
        """Refuse a flag that would have no effect. With a `job`, the environment counts too."""
        for setting in fields(settings):
            typed = self._typed.get(setting.name)
            condition = typed and unmet_condition(settings, setting, job)
            if typed and condition and not self._only_repeats(setting.name):
                raise UsageError(f"{typed.spelling.name} has an effect only with {condition.text}")

    def _only_repeats(self, name: str) -> bool:
        """Whether a typed value is that of the default, the preset or the stored run.

        Such a flag asks for nothing new, and a job that repeats its command must be able to resume.
        """
        scratch = copy(self)
        scratch.notes = []  # on the rounding of values that the run does not use
        others = (layer[name] for layer in self._not_typed if name in layer)
        typed = scratch._stored_value(name, self._typed[name])
        return any(scratch._stored_value(name, other) == typed for other in others)

    @property
    def num_env(self) -> int | None:
        workers = self._given["workers"]
        return workers.value if workers.spelling.name == "num_env" else None

    def path(self, name: str) -> Path | None:
        """Return a setting's path as an absolute one, from where the command was started."""
        if self[name] is None:
            return None
        return Path(os.path.normpath(self._directory / _path(name, self[name])))

    @property
    def time_limit(self) -> int:
        if self._time_limit is None:
            raise UsageError(
                "rollout_batch_size, gamma=1-1/T and the baselines preset need an environment "
                "with a time limit: give --cycle_steps and --gamma"
            )
        return self._time_limit

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._stored_value(name, self._given[name])
        return self._values[name]

    def _stored_value(self, name: str, given: Given) -> Any:
        """What the setting `name` holds, if it is `given` so under any of its spellings."""
        value = given.spelling.translate(given.value, self)
        per_rank = given.spelling is self._spellings[name] and name in SHARED_BY_NUM_ENV
        if per_rank and self.num_env:
            value = self.divide(name, value, self.num_env)
        return check_value(name, value, self._spellings[name].hint)

    def per_rank(self, name: str) -> int:
        """As baselines counts it, where the workers of `num_env` share it."""
        return self[name] * (self.num_env or 1)

    def divide(self, what: str, total: int, parts: int) -> int:
        each = -(-total // parts)
        if each * parts != total:
            self.notes.append(
                f"{what} is rounded up from {total} to {each * parts} ({parts} equal parts)"
            )
        return each

    def _task_of_dataset(self, chosen: Layer) -> Layer:
        """Unless the user names an environment, a dataset does; or its spaces stand in for one."""
        paths = {name: self.path(name) for name in ("dataset", "demo_file") if name in self._given}
        path, env = next(filter(None, paths.values()), None), chosen.get("env")
        if path is None or (env and env.value != "none"):
            return {}
        header = read_header(path)
        if header["env"] and not env and self.algorithm.has_policy:
            task = {name: header[name] for name in ("env", "env_kwargs") if name not in chosen}
            if header["eval_env_kwargs"] and not {"env_kwargs", "eval_env_kwargs"} & chosen.keys():
                task["eval_env_kwargs"] = header["eval_env_kwargs"]
        elif paths.get("dataset"):
            task = {"env": STAND_IN, "env_kwargs": {"path": str(path)}, "n_test_rollouts": 0}
            task["max_test_steps"] = 1
        else:
            task = {}
        return check_options(task, self._spellings)

    def _lent(self) -> Layer:
        """What the run that a setting names passes on."""
        layer: Layer = {}
        for setting in fields(self.algorithm):
            if (source := setting.metadata.get("run_of")) and (path := self.path(setting.name)):
                params = read_config(path / PARAMS)
                if params.get("alg") != source.alg:
                    raise UsageError(
                        f"{setting.name} needs a run of {source.alg}, "
                        f"but {path} is one of {params.get('alg')}"
                    )
                layer |= check_options({k: params[k] for k in source.inherits}, self._spellings)
        return layer

    def _defaults(self) -> Layer:
        layer = {}
        for setting in fields(self.algorithm):
            spelling = self._spellings[setting.metadata.get("total") or setting.name]
            if callable(setting.default_factory):
                layer[setting.name] = Given(spelling, setting.default_factory())
            elif not isinstance(setting.default, type(MISSING)):  # `launch` copies the sentinel
                layer[setting.name] = Given(spelling, setting.default)
            else:
                raise UsageError(f"the algorithm's setting {setting.name} needs a default")
        return layer | {"workers": Given(self._spellings["workers"], self.ranks)}

    def _file_layer(self, options: dict[str, Any], path: object) -> Layer:
        """On another number of workers, the recipe of a params.json keeps its totals."""
        if "format_version" not in options:
            return check_options(options, self._spellings, str(path))
        layer = check_options(_without(options, RECORD_KEYS), self._spellings, str(path))
        for setting in fields(self.algorithm):
            name, total_name = setting.name, setting.metadata.get("total")
            if total_name and name in options and "workers" in options:
                layer[name] = self._rescaled(layer[name], layer["workers"].value, total_name)
                recorded = options.get("totals")
                total = totalled(name, layer[name].value, layer["workers"].value)
                if isinstance(recorded, dict) and recorded.get(total_name, total) != total:
                    self.notes.append(f"{path}: {name} counts, and totals.{total_name} does not")
        if options.get("from_num_env") and "workers" in options:  # so flags count as they did
            workers = layer["workers"].value
            spelling = replace(self._spellings["num_env"], translate=lambda *_: workers)
            layer["workers"] = Given(
                spelling, check_value("from_num_env", options["from_num_env"], int)
            )
        return layer

    def _rescaled(self, given: Given, workers: int, total_name: str) -> Given:
        def translate(value: Any, run: Context) -> Any:
            if run["workers"] == workers:
                return value
            total = totalled(given.spelling.name, value, workers)
            return self._spellings[total_name].translate(total, run)

        return Given(replace(given.spelling, translate=translate), given.value)


def _as_total(options: Mapping[str, Any]) -> dict[str, Any]:
    """baselines' TRPO alone counts its budget over all ranks."""
    if "total_timesteps" in options:
        return dict(options)
    return {"total_timesteps" if k == "num_timesteps" else k: v for k, v in options.items()}


def _without(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _settings_of_policy(path: Path) -> dict[str, Any]:
    policy = load_policy(path)
    _, *widths, _ = policy.actor.sizes
    sizes = {"layers": len(widths)} | ({"hidden": widths[0]} if widths else {})
    return sizes | policy.normalizer.describe()


def _earlier_run(asked: Mapping[str, Any]) -> tuple[Path | None, dict[str, Any]]:
    """The params.json of the run that is resumed, or else of the one that is forked."""
    if check_value("resume", asked.get("resume", False), bool):
        folder = asked.get("log_path") or os.environ.get("OPENAI_LOGDIR")
        if not folder:
            raise UsageError("resume needs log_path, the folder of the run")
        if os.path.exists(path := _path("log_path", folder) / PARAMS):
            params = read_config(path)
            if "format_version" not in params:
                raise UsageError(f"{path.parent} is no mpirl run, so it cannot be resumed")
            return path, _without(params, _OF_ONE_LAUNCH)
    if asked.get("init_from") is not None:
        path = _path("init_from", asked["init_from"]) / PARAMS
        params = _without(read_config(path), (*_OF_ONE_RUN, "load_path", "totals"))
        if params.get("env") == STAND_IN:
            params = _without(params, ("env", "env_kwargs", "n_test_rollouts", "max_test_steps"))
        same_task = asked.get("env", params.get("env")) == params.get("env")
        if same_task and "env_kwargs" not in asked and "start_steps" in params:
            params["start_steps"] = 0  # it keeps the buffers, so it needs no second warm-up
        return path, params
    return None, {}
