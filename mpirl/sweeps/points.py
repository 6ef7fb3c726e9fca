"""A point of a sweep: one run, with a folder that its settings and seed decide."""

import hashlib
import json
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

from mpirl.envs.making import make_env, time_limit
from mpirl.errors import UsageError
from mpirl.mpi.world import World
from mpirl.settings import Settings
from mpirl.sweeps.plan import Options, Plan
from mpirl.training.checkpoints import Checkpoints
from mpirl.training.folder import require_usable
from mpirl.training.request import Request

_LONGEST_NAME = 100


@dataclass(frozen=True)
class Point:
    name: str
    folder: Path
    options: dict[str, str]
    ranks: int

    @property
    def flags(self) -> list[str]:
        """For training, but for the folder."""
        return [f"--{name}={value}" for name, value in self.options.items()]

    def check(self) -> None:
        """Refuse now what its run would refuse, such as a change to one that has begun."""
        try:
            settings = self._settings
            if self.folder.is_dir():
                require_usable(self.folder, settings)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def is_finished(self) -> bool:
        """Its checkpoint says so, whoever ran it. A larger budget makes it unfinished again."""
        with suppress(UsageError):  # its own launch will say what is damaged
            if checkpoint := Checkpoints(self.folder, World(None)).newest(workers=()):
                return checkpoint.learner["stages"][-1]["done"] >= self._settings.num_timesteps
        return False

    @cached_property
    def _settings(self) -> Settings:
        request = Request(self.options | {"log_path": self.folder, "resume": True}, self.ranks)
        if ":" in request["env"]:  # a user's own simulator may not run on a login node
            with suppress(UsageError):
                return request.settings(None)
        return request.settings(_time_limit(request["env"], json.dumps(request["env_kwargs"])))


def grid_points(plan: Plan, folder: Path) -> list[Point]:
    """Seed by seed, so that a sweep which is cut short has tried every setting."""
    settings = [
        dict(zip(plan.grid, values, strict=True)) for values in product(*plan.grid.values())
    ]
    by_setting = [points_of(values, plan, folder) for values in settings]
    return [point for one_seed in zip(*by_setting, strict=True) for point in one_seed]


def points_of(values: Options, plan: Plan, folder: Path) -> list[Point]:
    """One for each seed."""
    options = {name: _as_text(value) for name, value in (plan.settings | values).items()}
    group = Path(_folder_name(",".join(f"{name}={options[name]}" for name in sorted(values))))
    names = {seed: group / f"seed={seed}" for seed in plan.seeds}
    return [
        Point(str(name), folder / name, options | {"seed": str(seed)}, plan.np)
        for seed, name in names.items()
    ]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _folder_name(text: str) -> str:
    """It needs no quotes in a shell. Where that loses something, a hash keeps names apart."""
    name = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:_LONGEST_NAME]
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
    return name if name == text else f"{name}-{digest}"


@cache
def _time_limit(env: str, kwargs: str) -> int | None:
    with closing(make_env(env, json.loads(kwargs))) as made:
        return time_limit(made)
