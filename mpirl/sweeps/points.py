"""Defines the single runs (points) of a sweep, each in a folder named by its settings and seed."""

import hashlib
import json
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

from mpirl.config.files import PARAMS, read_config
from mpirl.config.resolver import SettingsResolver
from mpirl.envs.boundary import time_limit
from mpirl.envs.making import make_env
from mpirl.errors import UsageError
from mpirl.settings import Settings
from mpirl.sweeps.plan import SweepOptions, SweepPlan
from mpirl.training.checkpoints import read_newest_checkpoint
from mpirl.training.folder import require_usable

_LONGEST_NAME = 100


@dataclass(frozen=True)
class SweepPoint:
    """One run of a sweep: one choice of settings with one seed."""

    name: str  # its folder's path within the sweep, such as hidden=64/seed=0
    folder: Path
    options: dict[str, str]
    ranks: int

    @property
    def flags(self) -> list[str]:
        """The command-line flags that train this run of the sweep, except --log_path."""
        return [f"--{name}={value}" for name, value in self.options.items()]

    def check(self) -> None:
        """Validate this run's settings and folder, and raise the error that its start would."""
        try:
            settings = self._settings
            if self.folder.is_dir():
                require_usable(self.folder, settings)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def is_finished(self) -> bool:
        """Tell whether this run of the sweep has taken all of its steps; a resume may add more."""
        with suppress(UsageError):  # its own launch will say what is wrong
            steps = _steps_done(self.folder)
            return steps is not None and steps >= self._settings.num_timesteps
        return False

    @cached_property
    def _settings(self) -> Settings:
        """The settings that the run will have, after presets and defaults."""
        resolver = SettingsResolver.from_flags(
            self.options | {"log_path": self.folder, "resume": True}, self.ranks
        )
        env, kwargs = resolver["env"], json.dumps(resolver["env_kwargs"])
        # A wrong id must be found now. But a user's own simulator may not run on a login node, so
        # it is made only if a setting needs its time limit.
        if ":" not in env:
            _time_limit(env, kwargs)
        return resolver.with_time_limit(lambda: _time_limit(env, kwargs)).settings()


def grid_points(plan: SweepPlan, folder: Path) -> list[SweepPoint]:
    """Return all runs of a grid sweep, seed by seed, so that even a part tries every setting."""
    settings = [
        dict(zip(plan.grid, values, strict=True)) for values in product(*plan.grid.values())
    ]
    by_setting = [seed_points(values, plan, folder) for values in settings]
    return [point for one_seed in zip(*by_setting, strict=True) for point in one_seed]


def seed_points(values: SweepOptions, plan: SweepPlan, folder: Path) -> list[SweepPoint]:
    """Return a sweep's runs for one choice of `values` of the varied settings, one per seed."""
    options = {name: _as_text(value) for name, value in (plan.settings | values).items()}
    group = Path(_folder_name(",".join(f"{name}={options[name]}" for name in sorted(values))))
    names = {seed: group / f"seed={seed}" for seed in plan.seeds}
    return [
        SweepPoint(str(name), folder / name, options | {"seed": str(seed)}, plan.np)
        for seed, name in names.items()
    ]


def finished_run_folders(folder: Path, except_for: set[Path]) -> list[Path]:
    """Return the folders of a sweep's runs that used up the budget they were last given.

    They include points that have left the plan, since a resume may replace values and seeds.
    """
    finished = []
    for params in sorted([*folder.glob(f"seed=*/{PARAMS}"), *folder.glob(f"*/seed=*/{PARAMS}")]):
        if params.parent in except_for:
            continue
        with suppress(UsageError):  # a damaged run counts as unfinished
            steps = _steps_done(params.parent)
            if steps is not None and steps >= read_config(params)["num_timesteps"]:
                finished.append(params.parent)
    return finished


def _steps_done(folder: Path) -> int | None:
    """Return the steps of a run's last training stage by its newest checkpoint, or None."""
    checkpoint = read_newest_checkpoint(folder)
    return checkpoint.learner["stages"][-1]["done"] if checkpoint else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _folder_name(text: str) -> str:
    """Turn text into a folder name that is safe in a shell, with a hash if it loses characters."""
    name = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:_LONGEST_NAME]
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
    return name if name == text else f"{name}-{digest}"


@cache
def _time_limit(env: str, kwargs: str) -> int | None:
    """Return an environment's episode limit. `kwargs` is JSON, so that calls can be cached."""
    with closing(make_env(env, json.loads(kwargs))) as made:
        return time_limit(made)
