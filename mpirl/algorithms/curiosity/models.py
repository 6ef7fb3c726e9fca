"""The models whose errors are exploration bonuses, and the file that holds one.

They are the intrinsic curiosity module (ICM; Pathak et al. 2017) and random network distillation
(RND; Burda et al. 2019).
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from mpirl.algorithms.curiosity.novelty import Novelty
from mpirl.envs.images import colour_axes
from mpirl.errors import UsageError
from mpirl.nets.conv import ImageEncoder
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer
from mpirl.storage.file_format import FileFormat

CURIOSITY_FILE = FileFormat("mpirl curiosity model", version=1)
CURIOSITY_MODEL = "curiosity_model.pt"
BonusKind = Literal["squared", "cosine", "relative"]
EncoderKind = Literal["identity", "dense", "conv"]


def bonus_of(kind: BonusKind, features: Tensor, next_features: Tensor, predicted: Tensor) -> Tensor:
    """Return ICM's bonus, shape [B]: the error of the `predicted` next features."""
    if kind == "cosine":
        return 1 - cosine_similarity(predicted, next_features, dim=-1)
    error = (predicted - next_features).square().sum(dim=-1)
    if kind == "relative":
        return error / ((next_features - features).square().sum(dim=-1) + 1e-8)
    return error


def keep_highest(bonus: np.ndarray, ends_episode: np.ndarray, fraction: float) -> np.ndarray:
    """Keep the highest `fraction` of each episode's bonuses, and set the others to 0.

    A `fraction` of 0 turns this off, and keeps all.
    """
    if fraction == 0:
        return bonus
    kept = bonus.copy()
    for episode in np.split(kept, np.flatnonzero(ends_episode) + 1):  # views of `kept`
        dropped = int(len(episode) * (1 - fraction) + 1e-9)
        episode[episode.argsort(kind="stable")[:dropped]] = 0
    return kept


def _model_file(path: Path) -> Path:
    return path / CURIOSITY_MODEL if path.is_dir() else path


def stored_encoding(path: Path) -> EncoderKind:
    """Return the kind of encoder in a curiosity model's file, or in that of a run folder."""
    encoding: EncoderKind = CURIOSITY_FILE.read(_model_file(path))["form"]["encoder"]
    return encoding


def has_input_statistics(path: Path) -> bool:
    """Tell whether the curiosity model in a file, or in a run folder, standardizes its inputs."""
    weights = CURIOSITY_FILE.read(_model_file(path))["weights"]
    return bool(weights["encoder.normalizer.moments.count"])


@dataclass(frozen=True)
class CuriosityForm:
    """A record of a curiosity model's architecture, which is saved beside its weights."""

    encoder: EncoderKind
    image: Sequence[int] | None  # the shape of an observation, for the `conv` encoder
    features: int  # the size of the encoder's output
    hidden: Sequence[int]  # the widths of the hidden layers of the model whose error is the bonus
    actions: int  # the size of an action
    discrete: bool  # whether actions are one-hot choices
    counts: Sequence[int] = ()  # of the choices in each part of such an action, if it has several
    encoder_hidden: Sequence[int] = ()  # where they are not those of `hidden`
    inverse_hidden: Sequence[int] = ()  # likewise


class CuriosityEncoder(nn.Module):
    """Maps raw observations to the `size` features in which curiosity measures its errors."""

    def __init__(
        self, normalizer: Normalizer, form: CuriosityForm, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.normalizer, self.size = normalizer, normalizer.size
        self.pixels = ImageEncoder(colour_axes(form.image), rng) if form.image else None
        self.mlp = None
        if form.encoder != "identity":
            hidden = form.encoder_hidden or form.hidden
            sizes = [self.pixels.size, hidden[0]] if self.pixels else [self.size, *hidden]
            self.mlp = MLP([*sizes, form.features], rng=rng)
            self.size = form.features

    def forward(self, obs: Tensor) -> Tensor:
        reads_bytes = self.pixels and not self.normalizer.rules.normalize_observations
        inputs = obs / 255 - 0.5 if reads_bytes else self.normalizer(obs)
        if self.pixels:
            inputs = self.pixels(inputs)
        return self.mlp(inputs).squeeze(0) if self.mlp else inputs


class CuriosityModel(nn.Module):
    """The base class of models whose error on a transition is an exploration bonus.

    Its methods take raw observations, and actions within [-1, 1] or one-hot.
    """

    def __init__(self, encoder: CuriosityEncoder, form: CuriosityForm) -> None:
        super().__init__()
        self.encoder, self.form = encoder, form

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        """Return the loss to minimize under the key `loss`, and any of its parts to log."""
        raise NotImplementedError

    def bonus(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Return the exploration bonus of each transition, shape [B]."""
        raise NotImplementedError

    def save(self, path: Path) -> None:
        """Write the architecture and the weights to a curiosity model's file."""
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        CURIOSITY_FILE.write(path, {"form": asdict(self.form), "weights": weights})

    def load(self, path: Path, *, encoder_alone: bool) -> None:
        """Load a curiosity model's weights, or only its encoder's, from a file or a run folder."""
        file = _model_file(path)
        stored, own = CURIOSITY_FILE.read(file)["weights"], self.state_dict()
        if encoder_alone:
            stored, own = _encoder_weights(stored), _encoder_weights(own)
        for name in own | stored:
            has = list(stored[name].shape) if name in stored else "none"
            needs = list(own[name].shape) if name in own else "none"
            if has != needs:
                raise UsageError(
                    f"the curiosity model {file} has other shapes than this run's: "
                    f"for {name}, it has {has}, and the run needs {needs}"
                )
        self.load_state_dict(stored, strict=False)


def _encoder_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of a model's `state_dict` that belong to its submodule `encoder`."""
    return {name: value for name, value in weights.items() if name.startswith("encoder.")}


class ICM(CuriosityModel):
    """The intrinsic curiosity module, whose bonus is a forward model's error in feature space.

    An inverse model predicts the action from two consecutive features, which teaches the encoder to
    keep what the agent can affect.
    """

    def __init__(
        self,
        encoder: CuriosityEncoder,
        form: CuriosityForm,
        rng: np.random.Generator,
        kind: BonusKind,
        forward_weight: float,
    ) -> None:
        super().__init__(encoder, form)
        self.kind, self.forward_weight = kind, forward_weight
        size = encoder.size
        self.forward_model = MLP([size + form.actions, *form.hidden, size], rng=rng)
        inverse_hidden = form.inverse_hidden or form.hidden
        self.inverse_model = MLP([2 * size, *inverse_hidden, form.actions], rng=rng)

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        features, next_features = self.encoder(obs), self.encoder(next_obs)
        predicted = self._predict(features, action)
        # With a gradient through the target too, constant features would be the best.
        target = next_features.detach()
        if self.kind == "cosine":
            forward = bonus_of("cosine", features, target, predicted).mean()
        else:
            forward = (predicted - target).square().mean()
        predicted_action = self.inverse_model(torch.cat([features, next_features], dim=-1)).squeeze(
            0
        )
        if self.form.discrete:
            counts = list(self.form.counts) or [self.form.actions]
            parts = predicted_action.split(counts, dim=1), action.split(counts, dim=1)
            inverse = torch.stack([*map(cross_entropy, *parts)]).sum()
        else:
            inverse = (predicted_action.tanh() - action).square().mean()
        loss = self.forward_weight * forward + (1 - self.forward_weight) * inverse
        return {"loss": loss, "forward": forward, "inverse": inverse}

    def bonus(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        features = self.encoder(obs)
        return bonus_of(
            self.kind, features, self.encoder(next_obs), self._predict(features, action)
        )

    def _predict(self, features: Tensor, action: Tensor) -> Tensor:
        return self.forward_model(torch.cat([features, action], dim=-1)).squeeze(0)


class RND(CuriosityModel):
    """Random network distillation, whose bonus is the novelty of the next observation's features.

    Its encoder does not learn.
    """

    def __init__(
        self, encoder: CuriosityEncoder, form: CuriosityForm, rng: np.random.Generator
    ) -> None:
        super().__init__(encoder.requires_grad_(False), form)
        self.novelty = Novelty([encoder.size, *form.hidden, form.hidden[-1]], rng)

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        return {"loss": self.bonus(obs, action, next_obs).mean()}

    def bonus(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return self.novelty(self.encoder(next_obs))
