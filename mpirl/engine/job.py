"""The context that a run gives its training stages: settings, ranks, hardware and environments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from mpirl.accel.backend import ComputeBackend
from mpirl.engine.environments import Environments
from mpirl.engine.stopwatch import Stopwatch
from mpirl.envs.actions import ActionChoice
from mpirl.envs.goals import GoalTask
from mpirl.envs.images import Image, find_images, sole_uint8_image
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.mpi.world import World
from mpirl.replay.buffer import Rows
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng
from mpirl.settings import Settings, SettingsGroup
from mpirl.settings.networks import ArchitectureSettings, NetworkSource

S = TypeVar("S", bound=SettingsGroup)


@dataclass(frozen=True)
class Job:
    """The context of a training stage: the run's settings, ranks, device and environments.

    An algorithm's `stages` gets it, and passes it on.

    It never changes. A stage that needs another one makes it with `dataclasses.replace`.
    """

    settings: Settings
    world: World  # the ranks
    device: torch.device
    backend: ComputeBackend  # of updates
    envs: Environments
    stopwatch: Stopwatch
    notes: list[str]  # lines for the banner, to which any part of the run may add
    # Whether the run goes on from a checkpoint of its own. `settings.resume` does not tell, since
    # a new run may be started with it too.
    has_checkpoint: bool
    name: str = ""  # of a stage that comes before the last

    @cached_property
    def hosted(self) -> range:
        """The indices of the workers that this rank hosts."""
        return self.world.share(self.settings.workers)

    @property
    def prefix(self) -> str:
        """The prefix of this training stage's log keys. Keys of the run's own task have none."""
        return f"{self.name}/" if self.name else ""

    @property
    def env(self) -> FlatEnv:
        """An instance of the training environment that belongs to no worker."""
        return self.envs.example

    @property
    def is_discrete(self) -> bool:
        """Whether the action space is Discrete, MultiDiscrete or MultiBinary."""
        return isinstance(self.env.actions, ActionChoice)

    @property
    def encoder_choice(self) -> NetworkSource:
        """The run's `encoder`, or `flat` if its algorithm has no such setting."""
        if "encoder" not in vars(self.settings):
            return "flat"
        settings = self.settings_as(ArchitectureSettings)
        return settings.encoder_for(settings.encoder, settings.network)

    @cached_property
    def images(self) -> list[Image]:
        """The images within an observation that the run treats as such."""
        if self.encoder_choice == "pixels":
            return [image] if (image := sole_uint8_image(self.env.layout)) else []
        return [] if self.encoder_choice == "flat" else find_images(self.env.env, self.env.layout)

    def settings_as(self, group: type[S]) -> S:
        """Return the run's settings as the type `group`, or refuse if they are of another."""
        if not isinstance(self.settings, group):
            raise UsageError(
                f"the settings of {self.settings.alg} must derive from {group.__name__}"
            )
        return self.settings

    def require_goals(self) -> None:
        """Refuse an environment that has no goals."""
        self.envs.require_goals()

    def require_actions(self, *, discrete: bool) -> None:
        """Refuse an environment unless its actions are Discrete, or continuous, as asked."""
        if discrete != self.is_discrete or (discrete and self.env.actions.shape):
            needed = (
                "a Discrete action space" if discrete else "continuous actions (a Box of floats)"
            )
            is_team = bool(self.env.actions.agents)
            given = f"{self.env.env.action_space}{', for the whole team' * is_team}"
            if discrete and self.is_discrete:
                needed = "one Discrete choice, and no action of several parts"
            raise UsageError(
                f"this algorithm needs {needed}, but they are {given}; ppo takes those"
            )

    def for_stage(
        self, name: str, settings: Settings, env: FlatEnv, goal_task: GoalTask | None = None
    ) -> "Job":
        """Return the context for a pre-training stage with its own settings, task and seed."""
        seed = episode_seed(seeded_rng(self.settings.seed, SeedDomain.STAGE, *name.encode()))
        settings = replace(settings, seed=seed)
        factory = replace(self.envs.factory, settings=settings, first=env)
        return replace(self, name=name, settings=settings, envs=Environments.of(factory, goal_task))

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return an array as a tensor on the job's device."""
        return torch.from_numpy(array).to(self.device)

    def columns(self, parts: Sequence[Rows], *names: str) -> list[torch.Tensor]:
        """Join several tables of transitions, and return a tensor for each named column."""
        return [self.tensor(np.concatenate([rows[name] for rows in parts])) for name in names]

    def mean_over_workers(self, values: np.ndarray) -> np.ndarray:
        """Turn means over this rank's workers into means over all workers. Collective."""
        return self.world.allreduce(values * (len(self.hosted) / self.settings.workers))

    def own_copy(self, name: str, original: Path) -> Path:
        """Return where to read a model that the run loads: on a resume, its copy in the run folder.

        So a run still resumes when the original is gone.
        """
        kept = Path(str(self.settings.log_path), name)
        return kept if self.has_checkpoint and kept.exists() else original
