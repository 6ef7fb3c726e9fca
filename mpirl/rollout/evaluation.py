"""Noise-free test episodes: numbered, seeded by their number and dealt out over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from mpirl.envs.stepping import FlatEnv, Step
from mpirl.mpi.world import World
from mpirl.nets.policy import Policy
from mpirl.rollout.streams import Purpose, episode_seed, stream

Scores = dict[str, float]
UNLIMITED_EPISODE_CAP = 1000


def outcome(steps: list[Step]) -> Scores:
    """Success is what the episode's last step reports."""
    scores = {"return": sum(step.reward for step in steps), "length": len(steps)}
    success = steps[-1].success
    return scores if success is None else scores | {"success_rate": success}


@dataclass(frozen=True)
class Tester:
    env: FlatEnv
    seed: int
    max_steps: int

    def episode(self, policy: Policy, number: int) -> list[Step]:
        self.env.steps = 0
        self.env.reset(episode_seed(stream(self.seed, Purpose.TEST, number)))
        steps = [self.env.step(policy.act(self.env.obs))]
        while len(steps) < self.max_steps and not steps[-1].ends_episode:
            steps.append(self.env.step(policy.act(self.env.obs)))
        return steps

    def evaluate(
        self,
        policy: Policy,
        episodes: int,
        world: World,
        score: Callable[[list[Step]], Scores] = outcome,
    ) -> Scores:
        """The mean of each score over the episodes, on every rank. Collective."""
        mine = [score(self.episode(policy, number)) for number in world.share(episodes)]
        scored = [scores for ranks_part in world.allgather(mine) for scores in ranks_part]
        # An episode that does not report success, when others do, has failed.
        keys = sorted({key for scores in scored for key in scores})
        return {key: fmean(scores.get(key, 0.0) for scores in scored) for key in keys}
