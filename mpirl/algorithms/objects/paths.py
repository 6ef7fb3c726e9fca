"""The stages that make a trajectory model: noise-free episodes of the object, and a fit to them."""

from dataclasses import dataclass, replace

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
HELD_OUT_SHARE, HELD_OUT_ROWS = 0.3, 4096


class PathStage(Stage):
    """Its unit is an episode. Every rank gets all `paths`, whose last point is the goal."""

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
            for path, scores in (played for part in world.allgather(mine) for played in part):
                self.paths[self.done] = path
                self.done, self.steps = self.done + 1, self.steps + int(scores["length"])
                self.successes += scores.get("success_rate", 0.0)
        if self.done == self.budget:
            self._model.moments.add(self.paths.reshape(-1, self._model.goal_size), World(None))

    def evaluate(self) -> Scores:
        return {"success_rate": self.successes / self.done} if self.done else {}

    def _play(self, number: int) -> tuple[np.ndarray, Scores]:
        episode, layout = self._tester.begin(self._policy, number), self.job.env.layout
        steps = list(episode.play(self._policy.act))
        path = np.tile(steps[-1].next_obs[layout.achieved], (self._model.horizon + 1, 1))
        path[: len(steps)] = [step.obs[layout.achieved] for step in steps]
        path[-1] = steps[0].obs[layout.desired]
        return path, episode.scores()


@dataclass(frozen=True)
class PathObjective:
    """From a path's start to any of its points; or from any point to that `interval` steps on."""

    model: TrajectoryModel
    source: PathStage
    moving: OffPolicyStage  # lends its workers' streams, and its batch size
    interval: int | None

    def loss(self) -> Tensor:
        error = self._errors(self.moving.rngs, self.moving.settings.batch_size, held_out=False)
        return (error / self.model.scale).square().mean()

    def test(self) -> dict[str, Tensor]:
        job = self.moving.job
        rngs = [seeded_rng(job.settings.seed, SeedDomain.HELD_OUT, index) for index in job.hosted]
        errors = self._errors(rngs, -(-HELD_OUT_ROWS // job.settings.workers), held_out=True)
        return {"distance": errors.norm(dim=1).mean()}

    def _errors(self, rngs: list[np.random.Generator], size: int, *, held_out: bool) -> Tensor:
        paths, horizon = self.source.paths, self.model.horizon
        border = len(paths) - max(1, int(HELD_OUT_SHARE * len(paths)))
        low, high = (border, len(paths)) if held_out else (0, border)
        drawn = [rng.integers([low, 0], [high, horizon], (size, 2)) for rng in rngs]
        episode, time = np.concatenate(drawn).T
        start, ahead = (time, 0 * time + self.interval) if self.interval else (0 * time, time + 1)
        first, goal, target, steps = map(
            self.moving.job.tensor,
            (
                paths[episode, start],
                paths[episode, -1],
                paths[episode, np.minimum(start + ahead, horizon)],
                ahead[:, None].astype(np.float32),
            ),
        )
        predicted = self.model(first, goal, steps)
        return predicted - self.model.aligned(target, self.model.aligned(goal, first))
