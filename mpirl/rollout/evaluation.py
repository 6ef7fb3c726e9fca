"""Evaluates a policy on test episodes: without noise, seeded by number, and split over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from mpirl.envs.layers import Env
from mpirl.envs.stepping import FlatEnv, Options, Step
from mpirl.envs.tasks.family import Family, is_family
from mpirl.mpi.world import World
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import Episode, EpisodeCap, Scores
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng

# Gets consecutive steps of an episode, and returns further scores that are means over those steps.
StepScorer = Callable[[list[Step]], Scores]
VALUES_SCORED_AT_ONCE = 2**20  # of observations; bounds the memory that a long episode takes


def trial_length(driver: object) -> int:
    """Return the episodes per evaluation trial: 1, or several for a meta-RL policy that adapts.

    In a trial, a policy plays one task several times. Only the last episode is scored.
    """
    return driver.policy_state.episodes if isinstance(driver, Policy) and driver.policy_state else 1


def begin_episode(env: Env, policy: Policy | None, seed: int, number: int) -> tuple[int, Options]:
    """Return the seed and options for the reset of a test episode.

    The policy is reset too, unless it is in the middle of a trial, adapting to one task.
    """
    trial, episode_in_trial = divmod(number, trial_length(policy))
    options = None
    if policy is not None:
        if episode_in_trial == 0:
            policy.reset()
        adapts = policy.policy_state is not None and policy.policy_state.adapts
        if (adapts or policy.task is not None) and is_family(env):
            tasks = Family(env).test if adapts else [policy.task]
            options = {"task": tasks[trial % len(tasks)]}
    return episode_seed(seeded_rng(seed, SeedDomain.TEST, number)), options


def mean_scores(scored: Sequence[Scores]) -> Scores:
    """Average each score over episodes. One that reports no success, when others do, has failed."""
    keys = sorted({key for scores in scored for key in scores})
    return {key: fmean(scores.get(key, 0.0) for scores in scored) for key in keys}


@dataclass(frozen=True)
class Tester:
    """An evaluator that plays and scores a policy's test episodes, for one environment and seed."""

    env: FlatEnv
    seed: int
    cap: EpisodeCap
    options: Options = None  # for every reset, in place of the choice of a task

    def begin(self, policy: Policy, number: int) -> Episode:
        """Reset the environment for the test episode with this number, and return the episode."""
        seed, options = begin_episode(self.env.env, policy, self.seed, number)
        self.env.steps = 0
        return Episode(self.env, seed, self.options or options, self.cap, policy)

    def trial(self, policy: Policy, number: int, score: StepScorer | None = None) -> Scores:
        """Play one evaluation trial, and return the scores of its last episode.

        A trial is one episode, or several for a policy that adapts. Then each one's return is
        added.
        """
        length = trial_length(policy)
        episodes = [self._play(policy, number * length + i, score) for i in range(length)]
        if length == 1:
            return episodes[0]
        returns = {f"return_{i}": scores["return"] for i, scores in enumerate(episodes, start=1)}
        return episodes[-1] | returns

    def trials(
        self, policy: Policy, count: int, world: World, score: StepScorer | None = None
    ) -> list[Scores]:
        """Play `count` evaluation trials, split over the ranks; return all scores. Collective."""
        return self.cap.play_all(count, lambda number: self.trial(policy, number, score), world)

    def evaluate(
        self, policy: Policy, count: int, world: World, score: StepScorer | None = None
    ) -> Scores:
        """Evaluate a policy on `count` trials, and return each score's mean. Collective."""
        return mean_scores(self.trials(policy, count, world, score))

    def _play(self, policy: Policy, number: int, score: StepScorer | None) -> Scores:
        episode = self.begin(policy, number)
        means = Scores()
        steps = episode.play(policy.act)
        chunk_size = max(VALUES_SCORED_AT_ONCE // self.env.layout.size, 1)
        while chunk := list(islice(steps, chunk_size)):
            if score is None:
                continue
            for key, mean in score(chunk).items():
                earlier = means.get(key, mean)
                means[key] = earlier + (mean - earlier) * len(chunk) / episode.length
        return episode.scores() | means
