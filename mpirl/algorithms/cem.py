"""The cross-entropy method (Rubinstein 1999), with decaying noise (Szita and Lőrincz 2006)."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval

from mpirl import logger
from mpirl.accel.backend import computing_with
from mpirl.accel.capture import GraphCapture
from mpirl.engine.inputs import make_normalizer
from mpirl.engine.job import Job
from mpirl.engine.kit import choice_options
from mpirl.engine.stage import Stage, learned
from mpirl.errors import UsageError
from mpirl.memory import reserve
from mpirl.nets.actor_critic import Actor
from mpirl.nets.stochastic import Categorical
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import Episode, EpisodeCap, Scores
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng
from mpirl.settings import (
    Condition,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Width,
    setting,
)
from mpirl.settings.networks import InputSettings

MAX_WEIGHTS = 10**8  # of a whole population
_NEVER_IN_USE = {
    "info_keywords": Condition("monitor files, which cem does not write", lambda s: False),
    "precision": Condition(
        "gradient updates, which cem does not take", lambda s: s.precision != "bf16"
    ),
}


@dataclass(frozen=True, kw_only=True)
class CEM(InputSettings, only_with=_NEVER_IN_USE):
    """The cross-entropy method, which refits a Gaussian over policy weights to the best samples."""

    env = "CartPole-v1"
    num_timesteps: Count = 300_000
    epoch_steps: PositiveCount = 20_000
    population: Annotated[int, Interval(ge=1, le=10**6)] = setting(
        60,
        "Number of policies that the cross-entropy method samples in each iteration. Each plays "
        "one episode.",
    )
    elite_share: PositiveShare = setting(
        0.2,
        "Fraction of the sampled policies, the best by return, to which the cross-entropy method "
        "refits its Gaussian.",
    )
    initial_std: Positive = setting(
        1.0, "Initial standard deviation of the Gaussian from which each policy weight is sampled."
    )
    extra_variance: NonNegative = setting(
        0.25,
        "Variance that is added at first to the cross-entropy method's Gaussian over policy "
        "weights, so that it does not collapse early.",
    )
    extra_iterations: PositiveCount = setting(
        20,
        "Iterations over which the cross-entropy method's added sampling variance, "
        "extra_variance, falls linearly to 0.",
        only_with=Condition("extra_variance above 0", lambda s: s.extra_variance > 0),
    )
    layers: Annotated[int, Interval(ge=0, le=32)] = setting(
        0, "Number of hidden layers of the policy. With 0 it is linear."
    )
    hidden: Width = setting(
        16,
        "Width of the policy's hidden layers.",
        only_with=Condition("layers", lambda s: s.layers > 0),
    )

    @property
    def elites(self) -> int:
        """The number of best policies to which the cross-entropy method refits its Gaussian."""
        return round(self.elite_share * self.population)

    def stages(self, job: Job) -> list[Stage]:
        if self.elites < 2:
            raise UsageError(
                f"elite_share={self.elite_share} of population={self.population} is {self.elites}, "
                "but a variance needs at least 2 elites"
            )
        return [CEMStage(job, self)]


def refit(population: np.ndarray, scores: np.ndarray, elites: int) -> tuple[np.ndarray, np.ndarray]:
    """Fit the cross-entropy method's Gaussian: return the mean and variance of the `elites`
    best-scoring rows of `population`. Of equals, the earlier one wins.
    """
    best = population[np.argsort(-scores, kind="stable")[:elites]]
    return best.mean(axis=0), best.var(axis=0)


class CEMStage(Stage):
    """The training stage of the cross-entropy method. Each cycle samples a population of policies
    from a Gaussian, plays them, and refits the Gaussian to the best.

    The policy's weights are the Gaussian's mean, and `updates` counts iterations. No result depends
    on the workers or the ranks, down to the bits: an episode's randomness follows from its
    iteration and its index in the population.
    """

    saved = (*Stage.saved, learned("networks"), learned("variance"), "training_cap")
    policy: Policy

    def __init__(self, job: Job, settings: CEM) -> None:
        super().__init__(job, settings.num_timesteps, settings.epoch_steps)
        self.settings = settings
        normalizer = make_normalizer(job)
        sizes = [normalizer.size, *[settings.hidden] * settings.layers, job.env.actions.size]
        actor_class: Any = partial(Categorical, **choice_options(job)) if job.is_discrete else Actor
        self.policy = Policy(normalizer, actor_class(sizes).to(job.device), job.env.actions)
        self.networks = self.policy.networks
        self._member = actor_class(sizes).to(job.device)  # takes each sample's weights in turn
        self.variance = np.full(self._member.mlp.flat.numel(), settings.initial_std**2)
        if len(self.variance) * settings.population > MAX_WEIGHTS:
            raise UsageError(
                f"a population may hold {MAX_WEIGHTS:,} weights: lower --population or --hidden"
            )
        # The noise, its scaled form and the population, all in float64.
        size = 3 * self.variance.nbytes * settings.population
        reserve(size, "the population's weights", "lower --population or --hidden")
        self._env = job.envs.make_for_training("a member's episode")
        self._member_action = GraphCapture(
            lambda obs: self._member(normalizer(obs)), watch_each_call=False
        )
        self.training_cap = EpisodeCap(self._env.env)
        job.notes.append("the budget is rounded up to a whole iteration")

    @torch.no_grad()
    def cycle(self, limit: int) -> None:
        job, settings = self.job, self.settings
        mean = self.policy.actor.mlp.flat
        rng = seeded_rng(settings.seed, SeedDomain.POPULATION, self.updates)
        extra = settings.extra_variance * max(1 - self.updates / settings.extra_iterations, 0)
        noise = rng.standard_normal((settings.population, len(self.variance)))
        population = mean.cpu().numpy() + np.sqrt(self.variance + extra) * noise
        seeds = [episode_seed(rng) for _ in population]
        with job.stopwatch.timing("env"), computing_with(job.backend.in_float32()):
            played = self.training_cap.play_all(
                len(population), lambda i: self._play(population[i], seeds[i]), job.world
            )
        with job.stopwatch.timing("learn"):
            returns = np.array([scores["return"] for scores, _ in played])
            elite_mean, self.variance = refit(population, returns, settings.elites)
            mean.copy_(torch.from_numpy(elite_mean))
            for scores, moments in played:
                self.policy.normalizer.merge(*moments)
                self.steps += int(scores["length"])
            self._log_episodes([scores for scores, _ in played])
        self.updates += 1
        self.done = min(self.steps // settings.workers, self.budget)

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"weight_std": float(np.sqrt(self.variance).mean())}

    def _log_episodes(self, scored: list[Scores]) -> None:
        """Log the mean scores of an iteration's episodes under `train/`."""
        names = {name for scores in scored for name in scores}
        self.reports_success |= "success_rate" in names
        if self.reports_success:
            names.add("success_rate")
        if "cut_rate" in names:
            self.report_cuts("train", f"cut at {self.training_cap.steps} steps, as they never end")
        if self.job.world.rank == 0:
            for scores in scored:
                for name in sorted(names):
                    logger.logkv_mean(f"train/{name}", scores.get(name, 0.0))

    def _play(
        self, weights: np.ndarray, seed: int
    ) -> tuple[Scores, tuple[np.ndarray, np.ndarray, int]]:
        """Play one episode with a policy that has the given weights.

        Returns its scores, and the mean, standard deviation and count of its observations.
        """
        normalizer = self.policy.normalizer

        def act(obs: np.ndarray) -> np.ndarray:
            return self._member_action(self.job.tensor(obs[None])).cpu().numpy()[0]

        self._member.mlp.flat.copy_(torch.from_numpy(weights))
        episode = Episode(self._env, seed, None, self.training_cap)
        seen = np.stack([step.obs for step in episode.play(act)])
        inputs = normalizer.arranged(seen).astype(float)
        return episode.scores(), (inputs.mean(axis=0), inputs.std(axis=0), len(inputs))
