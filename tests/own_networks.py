"""Networks and learners as a user writes them."""

from dataclasses import dataclass

import torch
from torch import nn

from mpirl import extend


class Residual(nn.Module):
    """It has LayerNorm, dropout, a skip connection and a buffer of random numbers."""

    def __init__(self, inputs, outputs, width=8, dropout=0.2):
        super().__init__()
        self.register_buffer("gain", 1 + 0.1 * torch.randn(inputs))
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.block = nn.Sequential(
            nn.Linear(width, width), nn.Dropout(dropout), nn.LayerNorm(width)
        )
        self.activation = torch.relu

    def forward(self, x):
        x = self.activation(self.first(x * self.gain))
        return self.last(x + self.activation(self.block(x)))


def batch_norm(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))


class RunningMean(nn.Linear):
    """Its buffer follows the data."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.zeros(inputs))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(dim=0), 0.1)
        return super().forward(x - self.mean)


class Forgetful(nn.Linear):
    """No `state_dict` holds its random features, which its zero weights hide at first."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.features = torch.randn(inputs, inputs)
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return super().forward(x @ self.features)


def learner_with(make_actor, make_critic=None):
    """Return an algorithm whose learner builds its networks from the kit by these functions."""

    class Learner(extend.Learner):
        def __init__(self, settings, kit):
            self.actor = make_actor(kit)
            self.critic = (make_critic or nn.Linear)(kit.obs_size + kit.action_size, 1)
            self.target_actor = extend.target_of(self.actor)
            weights = [*self.actor.parameters(), *self.critic.parameters()]
            self.optimizer = kit.optimizer(weights, 0.01)

        def update(self, batch):
            value = self.critic(torch.cat([batch.obs, batch.action], dim=1))[:, 0]
            cloning = (self.actor(batch.obs) - batch.obs[:, :1].tanh()).square().mean()
            self.optimizer.minimize(cloning + batch.mean_loss(value - batch.reward))
            return {"loss/actor": cloning}

    @dataclass(frozen=True, kw_only=True)
    class Own(extend.OffPolicySettings):
        def stages(self, job):
            return [extend.OffPolicyStage(job, Learner, extend.GaussianNoise(0.1))]

    return Own
