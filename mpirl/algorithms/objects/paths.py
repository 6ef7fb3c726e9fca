"""Records the paths of a trained, self-moving object in noise-free episodes, and defines the
loss of the model that learns to predict them.
"""

import math
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from torch import Tensor

from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage, learned
from mpirl.memory import reserve
from mpirl.mpi.world import World
from mpirl.nets.models.trajectories import TrajectoryModel
from mpirl.rollout.episodes import EpisodeCap, Scores
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng

EPISODES_PER_CYCLE = 24
HELD_OUT_FRACTION = 0.3  # the last of the paths, which are kept for tests
HELD_OUT_ROWS = 4096  # predictions that a test makes, over all workers


class PathStage(Stage):
    """The stage that records the paths along which a trained, self-moving object reaches goals,
    as training data for a model that predicts such paths.

    Its budget counts episodes. Every rank gets all `paths`, [episodes, horizon + 1, goal_size]. The
    last point of a path is its goal.
    """

    saved = (*Stage.saved, learned("paths"), "successes")

    def __init__(self, moving: OffPolicyStage, model: TrajectoryModel, episodes: int) -> None:
        super().__init__(replace(moving.job, name="paths"), episodes, episodes)
        seed = episode_seed(seeded_rng(self.job.settings.seed, SeedDomain.PROBE))
        cap = EpisodeCap(self.job.env.env, model.horizon)
        self._tester = replace(self.job.envs.tester, seed=seed, cap=cap)
        self._policy, self._model = moving.policy, model
        size = 12 * episodes * (model.horizon + 1) * model.goal_size  # also once in float64
        reserve(size, "the object's paths", "lower --trajectory_episodes")
        self.paths = np.zeros((episodes, model.horizon + 1, model.goal_size), np.float32)
        self.successes = 0.0

    def cycle(self, limit: int) -> None:
        world = self.job.world
        with self.job.stopwatch.timing("env"):
            mine = [self._play(self.done + i) for i in world.share(min(limit, EPISODES_PER_CYCLE))]
            for path, scores in chain.from_iterable(world.allgather(mine)):
                self.paths[self.done] = path
                self.done += 1
                self.steps += int(scores["length"])
                self.successes += scores.get("success_rate", 0.0)
        if self.done == self.budget:
            self._model.moments.add(self.paths.reshape(-1, self._model.goal_size), World(None))

    def evaluate(self) -> Scores:
        return {"success_rate": self.successes / self.done} if self.done else {}

    def _play(self, number: int) -> tuple[np.ndarray, Scores]:
        """Play one episode, and return its sequence of achieved goals and its scores. The sequence
        of a short episode is padded with its last point.
        """
        layout = self.job.env.layout
        episode = self._tester.begin(self._policy, number)
        steps = list(episode.play(self._policy.act))
        path = np.tile(steps[-1].next_obs[layout.achieved], (self._model.horizon + 1, 1))
        path[: len(steps)] = [step.obs[layout.achieved] for step in steps]
        path[-1] = steps[0].obs[layout.desired]
        return path, episode.scores()


@dataclass(frozen=True)
class PathObjective:
    """The training loss and held-out error of a model that predicts an object's path to a goal.

    Without an `interval`, the model predicts any point of a path from the path's start. With one,
    it predicts from any point the one that lies `interval` steps on.
    """

    model: TrajectoryModel
    source: PathStage
    moving: OffPolicyStage  # the object's stage, whose generators and batch size are used
    interval: int | None

    def loss(self) -> Tensor:
        error = self._errors(self.moving.rngs, self.moving.settings.batch_size, held_out=False)
        return (error / self.model.scale).square().mean()

    def test(self) -> dict[str, Tensor]:
        job = self.moving.job
        rngs = [seeded_rng(job.settings.seed, SeedDomain.HELD_OUT, index) for index in job.hosted]
        errors = self._errors(rngs, math.ceil(HELD_OUT_ROWS / job.settings.workers), held_out=True)
        return {"distance": errors.norm(dim=1).mean()}

    def _errors(self, rngs: list[np.random.Generator], size: int, *, held_out: bool) -> Tensor:
        paths, horizon = self.source.paths, self.model.horizon
        border = len(paths) - max(1, int(HELD_OUT_FRACTION * len(paths)))
        low, high = (border, len(paths)) if held_out else (0, border)
        drawn = [rng.integers([low, 0], [high, horizon], (size, 2)) for rng in rngs]
        episode, time = np.concatenate(drawn).T
        if self.interval is None:
            start, steps_ahead = np.zeros_like(time), time + 1
        else:
            start, steps_ahead = time, np.full_like(time, self.interval)
        tensor = self.moving.job.tensor
        first = tensor(paths[episode, start])
        goal = tensor(paths[episode, -1])
        target = tensor(paths[episode, np.minimum(start + steps_ahead, horizon)])
        predicted = self.model(first, goal, tensor(steps_ahead[:, None].astype(np.float32)))
        return predicted - self.model.aligned(target, self.model.aligned(goal, first))
