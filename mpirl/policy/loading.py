"""Rebuilds a policy from its file, which describes the inputs, the network and the action scale."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpirl.envs.actions import Actions, described_actions
from mpirl.envs.process_state import default_dtype
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.memory import TooLargeError
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.policy.actors import act_alike, build_actor, encoders_of, has_stock_network
from mpirl.policy.kinds import policy_state_class
from mpirl.policy.policy import BEST_POLICY, POLICY_FILE, Policy
from mpirl.policy.structure import MissingCodeError
from mpirl.settings.networks import LAYER_NORM


def load_policy(path: str | os.PathLike[str], *, allow_import: bool = False) -> Policy:
    """Read a policy file, or the best policy of a run folder. It needs no MPI.

    The file of a policy with a network of the user's names the code that builds it. Importing that
    runs it, so it happens only with `allow_import`.
    """
    return StoredPolicy(path).load(allow_import=allow_import)


class StoredPolicy:
    """A policy file that has been read, but whose networks have not been built.

    So nothing that it names has been imported yet.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Read a policy file, or the best policy of a run folder."""
        self.file = Path(path).expanduser()
        if self.file.is_dir():
            self.file /= BEST_POLICY
        self.content = POLICY_FILE.read(self.file)
        with self._reporting_faults():
            self.layout = ObservationLayout.from_description(self.content["observations"])
            self.actions: Actions = described_actions(self.content["actions"])
            self.network: dict[str, Any] = dict(self.content["network"])

    def load(self, *, allow_import: bool = False, actor: nn.Module | None = None) -> Policy:
        """Build the policy from its file. A given `actor` gets the weights instead of a new one."""
        with self._reporting_faults():
            return policy_from_snapshot(self.content, allow_import=allow_import, actor=actor)

    def settings(self) -> dict[str, Any]:
        """Return the settings that give a run this policy's normalization and built-in network."""
        with self._reporting_faults():
            origin = self.layout.origin.tolist() if self.layout.origin.any() else None
            settings = asdict(InputRules(**self.content["inputs"]))
            settings["observation_origin"] = origin
            settings |= self._encoder_settings()
            source = self.network.get("source", {})
            if has_stock_network(self.network):
                _, *widths, _ = self.network["sizes"]
            elif source.get("factory") == LAYER_NORM:
                kwargs = dict(source["kwargs"])
                widths = kwargs.pop("hidden")
                settings |= {"network": LAYER_NORM, "network_kwargs": kwargs}
            else:
                return settings
            if len(set(widths)) > 1:
                return settings | {"hidden": widths}
            return settings | {"layers": len(widths)} | ({"hidden": widths[0]} if widths else {})

    def _encoder_settings(self) -> dict[str, Any]:
        """Return the settings that give a run this policy's built-in encoders and action mask."""
        encoders = encoders_of(self.network)
        settings: dict[str, Any] = {"action_masks": self.layout.mask is not None}
        if not encoders.keys() & {"conv", "users"}:
            settings["encoder"] = "flat"
        for cell in encoders.keys() & {"lstm", "gru"}:
            settings |= {"network": cell, "memory_units": encoders[cell]["units"]}
        return settings

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except TooLargeError as error:
            raise UsageError(f"cannot load {self.file}: {error.shortage}") from None
        except MissingCodeError as error:
            raise MissingCodeError(f"cannot load {self.file}: {error}", error.needs) from None
        except UsageError as error:
            raise UsageError(f"cannot load {self.file}: {error}") from error
        except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            message = f"the parts of the policy file {self.file} do not fit together"
            if not has_stock_network(getattr(self, "network", {})):
                message += ": has the code of its network changed since it was saved?"
            raise UsageError(message) from error


@default_dtype(torch.float32)
def policy_from_snapshot(
    snapshot: dict[str, Any], *, allow_import: bool = False, actor: nn.Module | None = None
) -> Policy:
    """Rebuild a policy from a policy file's content, in float32 whatever torch's default is."""
    layout = ObservationLayout.from_description(snapshot["observations"])
    normalized_layout, policy_state = layout, None
    if snapshot.get("recall"):
        arguments = dict(snapshot["recall"])
        normalized_layout = ObservationLayout.from_description(arguments.pop("seen"))
        policy_state = policy_state_class(arguments.pop("kind"))(**arguments)
    normalizer = Normalizer(normalized_layout, InputRules(**snapshot["inputs"]))
    if actor is None:
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's generator as it is
            actor = build_actor(snapshot["network"], allow_import=allow_import)
    policy = Policy(normalizer, actor, described_actions(snapshot["actions"]), policy_state, layout)
    policy.networks.eval().load_state_dict(snapshot["weights"])
    policy.task = snapshot.get("task")
    if not has_stock_network(snapshot["network"]):
        recorded = snapshot["network"]["probe"]
        if not act_alike(policy.probe_actions(), recorded, same_hardware=False):
            raise UsageError(
                "its actor no longer acts as it did when it was saved, so the code of its network "
                "has changed: restore that code"
            )
    return policy
