"""PPO for robot manipulation, with an auxiliary reward for moving the object the way a simulated,
self-moving copy of it has learned to move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from mpirl import logger
from mpirl.algorithms.curiosity.novelty import Gate
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.locomotion_rewards import LocomotionRewards, combined
from mpirl.algorithms.objects.moving import LEARNED, RAW_OBSERVATIONS
from mpirl.algorithms.ppo import PPO, PPOLearner
from mpirl.engine.job import Job
from mpirl.engine.on_policy.stage import OnPolicyStage
from mpirl.engine.rewards import RawSteps, RewardShaper
from mpirl.engine.stage import Stage
from mpirl.replay.buffer import Rows
from mpirl.settings import Condition, NonNegative, PositiveCount, setting

GATED = Condition("rnd_gate", lambda s: s.rnd_gate)


@dataclass(frozen=True, kw_only=True)
class PPOBD(PPO, ObjectSettings, without=RAW_OBSERVATIONS):
    """PPO, plus a reward for moving an object as a self-moving copy learned to. No hindsight."""

    env = "mpirl/PointPush-v0"
    gamma = 0.98
    aux_form: Literal["summed", "masked"] = setting(
        "summed",
        "How the task's reward r is combined with r_aux, the auxiliary reward for moving the "
        "manipulated object well: summed learns r + r_aux, and masked learns r + abs(r) r_aux.",
        only_with=Condition("aux_weight above 0", lambda s: s.aux_weight > 0),
    )
    aux_weight: NonNegative = setting(
        1.0,
        "A factor on the auxiliary reward that the robot gets for moving the manipulated object "
        "well.",
    )
    rnd_gate: bool = setting(
        False,
        "Replace the auxiliary reward by its mean in states that are unfamiliar to the "
        "pre-trained model that gives it, as judged by random network distillation.",
    )
    pred_th: NonNegative = setting(
        2e-4,
        "The error of random network distillation above which a state counts as unfamiliar, so "
        "that rnd_gate replaces its auxiliary reward by the mean.",
        only_with=GATED,
    )
    gate_updates: PositiveCount = setting(
        4000,
        "Gradient updates of the random network distillation predictor with which rnd_gate "
        "detects unfamiliar states. With too few, it rejects familiar states too.",
        only_with=(GATED, LEARNED),
    )
    object_keeps_learning: bool = setting(
        False,
        "Go on training the model that gives the auxiliary reward while the robot learns, instead "
        "of freezing it: after each rollout, each pre-training stage does one more cycle.",
        only_with=LEARNED,
    )

    def stages(self, job: Job) -> list[Stage]:
        updates = self.gate_updates if self.rnd_gate else 0
        earlier, rewards = locomotion_stages(job, self.aux_form, novelty_updates=updates)
        pretraining, curiosity = self.curiosity_parts(job)
        concurrent_stages = earlier if self.object_keeps_learning else []
        shapers = [LocomotionShaper(job, self, rewards, concurrent_stages), *curiosity]
        return [*earlier, *pretraining, RobotStage(job, shapers, concurrent_stages)]


class RobotStage(OnPolicyStage):
    """The stage that trains the robot with PPO, while the models that give its auxiliary reward may
    go on learning.
    """

    def __init__(
        self, job: Job, shapers: Sequence[RewardShaper], concurrent_stages: Sequence[Stage]
    ) -> None:
        super().__init__(job, PPOLearner, shapers)
        self._concurrent_stages = concurrent_stages

    def start(self, folder: Path) -> list[int]:
        restarted = super().start(folder)
        for stage in self._concurrent_stages:
            restarted += stage.start(folder)
        return restarted

    def statistics(self) -> dict[str, float]:
        for stage in self._concurrent_stages:
            stage.settle_success()
        return super().statistics()


class LocomotionShaper(RewardShaper):
    """The reward shaper that adds to PPO's rollouts a weighted auxiliary reward for moving an
    object well, and can filter that reward out in unfamiliar states.
    """

    saved = ("rewards", "gate")
    loaded_by = ("object_model",)

    def __init__(
        self,
        job: Job,
        settings: PPOBD,
        rewards: LocomotionRewards,
        concurrent_stages: Sequence[Stage],
    ) -> None:
        self._settings, self._concurrent_stages = settings, concurrent_stages
        self.rewards = rewards
        self.gate = Gate(settings.pred_th, job.world)

    @torch.no_grad()
    def _auxiliary(self, obs: torch.Tensor, next_obs: torch.Tensor) -> torch.Tensor:
        auxiliary = self.rewards.auxiliary(obs, next_obs)
        if self._settings.rnd_gate:
            auxiliary, rejected = self.gate(auxiliary, self.rewards.novelty(next_obs))
            logger.logkv_mean("aux_rejected", rejected)
        return self._settings.aux_weight * auxiliary

    def shape(self, steps: RawSteps) -> torch.Tensor:
        auxiliary = self._auxiliary(steps.obs, steps.next_obs)
        return combined(steps.reward, auxiliary, self._settings.aux_form)

    def observe(self, new_steps: Sequence[Rows]) -> None:
        """Train the auxiliary reward's models for one more cycle, if they are to go on learning
        beside the policy. Collective.
        """
        for stage in self._concurrent_stages:
            stage.cycle(stage.budget)

    def write_files(self, folder: Path) -> None:
        self.rewards.write_files(folder)
