"""Deep Q-learning from demonstrations (Hester et al. 2018)."""

from dataclasses import dataclass, replace

from torch import Tensor

from mpirl import extend
from mpirl.algorithms.dqn import DQN, DQNLearner
from mpirl.engine.off_policy.offline import PretrainingStage
from mpirl.extend import Condition, NonNegative, PositiveCount, setting


@dataclass(frozen=True, kw_only=True)
class DQfD(DQN):
    """Deep Q-learning from demonstrations, which are read from the file in demo_file."""

    start_steps = 0
    exploration_steps = 0
    exploration_final_eps = 0.01
    noise_repeat = 1
    n_step = 10
    weight_decay = 2e-5
    prioritized_replay = True
    prioritized_replay_alpha = 0.4
    prioritized_replay_beta0 = 0.6
    pretrain_updates: PositiveCount = setting(
        3000, "Updates on the demonstrations alone, before the first environment step."
    )
    margin: NonNegative = setting(
        0.8,
        "How far the Q-value of a demonstrated action should lie above those of all others.",
        only_with=Condition("margin_weight above 0", lambda s: s.margin_weight > 0),
        in_reward_units=True,
    )
    margin_weight: NonNegative = setting(
        1.0, "Weight of the margin loss, which favours demonstrated actions."
    )
    n_step_weight: NonNegative = setting(
        1.0,
        "Weight of the n-step TD loss, beside the 1-step one.",
        only_with=Condition("n_step above 1", lambda s: s.n_step > 1),
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        if self.demo_file is None:
            raise extend.UsageError("dqfd needs --demo_file; mpirl collect records one")
        acting = self.q_learning_stage(job, DQfDLearner)
        return [PretrainingStage(acting, "pretrain", self.pretrain_updates), acting]


def margin_loss(values: Tensor, action: Tensor, margin: float) -> Tensor:
    """Return DQfD's large-margin loss [B]: max_a [Q(s, a) + margin (a != a_E)] - Q(s, a_E), where
    a_E is the demonstrated action.
    """
    return (values + margin * (1 - action)).amax(dim=-1) - (values * action).sum(dim=-1)


class DQfDLearner(DQNLearner):
    """DQN with a 1-step loss, an n-step loss, and a margin loss on the demonstrations."""

    settings: DQfD

    @extend.captured
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the Q-network on the sum of the losses, and move the target when it is due."""
        settings, values = self.settings, self.actor.values(batch.obs)
        losses = {"loss/critic": self.td_loss(values, batch.one_step or batch)}
        if batch.one_step is not None:
            n_step = replace(batch, report_errors=None)  # the 1-step errors set the priorities
            losses["loss/n_step"] = settings.n_step_weight * self.td_loss(values, n_step)
        assert batch.demo is not None
        shortfall = batch.demo * margin_loss(values, batch.action, settings.margin)
        losses["loss/margin"] = settings.margin_weight * batch.mean(shortfall)

        first, *others = losses.values()
        self.optimizer.minimize(sum(others, first))
        self.move_target_if_due(batch)
        return losses
