"""Noise-free test episodes: numbered, seeded by their number and dealt out over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from mpirl.envs.making import Env
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.envs.tasks.family import Family, is_family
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


def trial_length(driver: object) -> int:
    """The episodes of one task over which a policy adapts. The last one counts."""
    return driver.recall.episodes if isinstance(driver, Policy) and driver.recall else 1


def begin_episode(env: Env, policy: Policy | None, seed: int, number: int) -> tuple[int, Options]:
    """The seed and options of a test episode. Before a trial's first, the policy forgets."""
    trial, place = divmod(number, trial_length(policy))
    options = None
    if policy is not None:
        if place == 0:
            policy.reset()
        adapts = policy.recall is not None and policy.recall.adapts
        if (adapts or policy.task is not None) and is_family(env):
            tasks = Family(env).test if adapts else [policy.task]
            options = {"task": tasks[trial % len(tasks)]}
    return episode_seed(stream(seed, Purpose.TEST, number)), options


@dataclass(frozen=True)
class Tester:
    env: FlatEnv
    seed: int
    max_steps: int
    options: Options = None

    def episode(self, policy: Policy, number: int) -> list[Step]:
        env, steps = self.env, list[Step]()
        seed, options = begin_episode(env.env, policy, self.seed, number)
        env.steps = 0
        env.reset(seed, self.options or options)
        over = False
        while not over:
            steps.append(step := env.step(policy.act(env.obs)))
            over = step.ends_episode or len(steps) >= self.max_steps
            policy.remember(step.obs, step.action, step.reward, step.next_obs, over)
        return steps

    def trial(
        self, policy: Policy, number: int, score: Callable[[list[Step]], Scores] = outcome
    ) -> Scores:
        """Those of its last episode, and if there are several, the return of each."""
        length = trial_length(policy)
        episodes = [self.episode(policy, number * length + place) for place in range(length)]
        each = {f"return_{i}": outcome(steps)["return"] for i, steps in enumerate(episodes, 1)}
        return score(episodes[-1]) | (each if length > 1 else {})

    def evaluate(
        self,
        policy: Policy,
        episodes: int,
        world: World,
        score: Callable[[list[Step]], Scores] = outcome,
    ) -> Scores:
        """The mean of each score over so many trials, on every rank. Collective."""
        mine = [self.trial(policy, number, score) for number in world.share(episodes)]
        scored = [scores for ranks_part in world.allgather(mine) for scores in ranks_part]
        # An episode that does not report success, when others do, has failed.
        keys = sorted({key for scores in scored for key in scores})
        return {key: fmean(scores.get(key, 0.0) for scores in scored) for key in keys}
