"""The intrinsic curiosity module (Pathak et al. 2017): the bonus is a forward model's error."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from mpirl.algorithms.curiosity.novelty import Novelty
from mpirl.errors import UsageError
from mpirl.nets.conv import ImageEncoder
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer
from mpirl.storage.file_format import FileFormat

CURIOSITY_FILE = FileFormat("mpirl curiosity model", version=1)
CURIOSITY_MODEL = "curiosity_model.pt"
Bonus = Literal["squared", "cosine", "relative"]
Encoding = Literal["identity", "dense", "conv"]


def bonus_of(kind: Bonus, features: Tensor, after: Tensor, predicted: Tensor) -> Tensor:
    """Shape [B]."""
    if kind == "cosine":
        return 1 - cosine_similarity(predicted, after, dim=-1)
    error = (predicted - after).square().sum(dim=-1)
    return error / ((after - features).square().sum(dim=-1) + 1e-8) if kind == "relative" else error


def top_share(bonus: np.ndarray, last: np.ndarray, share: float) -> np.ndarray:
    """Zeroes the lowest floor(T (1 - share)) of each episode's T bonuses. 0 keeps all."""
    kept = bonus.copy()
    for episode in np.split(kept, np.flatnonzero(last) + 1) if share else ():
        episode[episode.argsort(kind="stable")[: int(len(episode) * (1 - share) + 1e-9)]] = 0
    return kept


def _model_file(path: Path) -> Path:
    return path / CURIOSITY_MODEL if path.is_dir() else path


def stored_encoding(path: Path) -> Encoding:
    """The kind of encoder in a curiosity model's file, or in that of a run folder."""
    encoding: Encoding = CURIOSITY_FILE.read(_model_file(path))["form"]["encoder"]
    return encoding


@dataclass(frozen=True)
class CuriosityForm:
    encoder: Encoding
    image: Sequence[int] | None  # its shape, for `conv`
    features: int
    hidden: Sequence[int]
    actions: int
    discrete: bool


class Encoder(nn.Module):
    """From raw observations to features."""

    def __init__(
        self, normalizer: Normalizer, form: CuriosityForm, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.normalizer, self.size = normalizer, normalizer.size
        self.pixels = ImageEncoder(form.image, rng) if form.image else None
        self.mlp = None
        if form.encoder != "identity":
            sizes = [self.pixels.size, form.hidden[0]] if self.pixels else [self.size, *form.hidden]
            self.mlp, self.size = MLP([*sizes, form.features], rng=rng), form.features

    def forward(self, obs: Tensor) -> Tensor:
        inputs = self.pixels(obs) if self.pixels else self.normalizer(obs)
        return self.mlp(inputs).squeeze(0) if self.mlp else inputs


class CuriosityModel(nn.Module):
    """Its methods take raw observations, and actions as the environment took them."""

    def __init__(self, encoder: Encoder, form: CuriosityForm) -> None:
        super().__init__()
        self.encoder, self.form = encoder, form

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        """`loss` is to be minimized, and the others are logged."""
        raise NotImplementedError

    def bonus(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        raise NotImplementedError

    def save(self, path: Path) -> None:
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        CURIOSITY_FILE.write(path, {"form": asdict(self.form), "weights": weights})

    def load(self, path: Path, *, encoder_alone: bool) -> None:
        """From a file, or from that of a run folder."""
        file = _model_file(path)
        part = "encoder." if encoder_alone else ""
        theirs, ours = (
            {name: value for name, value in weights.items() if name.startswith(part)}
            for weights in (CURIOSITY_FILE.read(file)["weights"], self.state_dict())
        )
        for name in {**ours, **theirs}:
            has, needs = (list(w[name].shape) if name in w else "none" for w in (theirs, ours))
            if has != needs:
                raise UsageError(
                    f"the curiosity model {file} has other shapes than this run's: "
                    f"for {name}, it has {has}, and the run needs {needs}"
                )
        self.load_state_dict(theirs, strict=False)


class ICM(CuriosityModel):
    def __init__(
        self,
        encoder: Encoder,
        form: CuriosityForm,
        rng: np.random.Generator,
        kind: Bonus,
        forward_weight: float,
    ) -> None:
        super().__init__(encoder, form)
        self.kind, self.forward_weight, size = kind, forward_weight, encoder.size
        self.forward_model = MLP([size + form.actions, *form.hidden, size], rng=rng)
        self.inverse_model = MLP([2 * size, *form.hidden, form.actions], rng=rng)

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        features, after = self.encoder(obs), self.encoder(next_obs)
        # With a gradient through the target too, constant features would be the best.
        predicted, target = self._predict(features, action), after.detach()
        if self.kind == "cosine":
            forward = bonus_of("cosine", features, target, predicted).mean()
        else:
            forward = (predicted - target).square().mean()
        guess = self.inverse_model(torch.cat([features, after], dim=-1)).squeeze(0)
        if self.form.discrete:
            inverse = cross_entropy(guess, action)
        else:
            inverse = (guess.tanh() - action).square().mean()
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
    """The bonus is the novelty of the next observation's features. Its encoder does not learn."""

    def __init__(self, encoder: Encoder, form: CuriosityForm, rng: np.random.Generator) -> None:
        super().__init__(encoder.requires_grad_(False), form)
        self.novelty = Novelty([encoder.size, *form.hidden, form.hidden[-1]], rng)

    def losses(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        return {"loss": self.bonus(obs, action, next_obs).mean()}

    def bonus(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return self.novelty(self.encoder(next_obs))
