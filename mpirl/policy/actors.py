"""Describes an actor network for a policy file, and rebuilds it, be it mpirl's or the user's.

The file's entry "network" has one of three forms:

- One of mpirl's actors: its `kind`, and the arguments of its class.
- The same with a network from a factory: "source" adds the factory's name and arguments.
- Any other module: the kind "module", with its `structure` as data.

Either of the first two may have an "encoder". One that is the user's names its "source" too.

All that has a source or a structure runs code that may change after the file is written. So the
file also holds what the actor gave for a few fixed inputs, and loading checks that it still does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.assembly import assemble_actor
from mpirl.nets.encoders import ConvEncoder, EncodedNetwork, Encoder, UsersEncoder
from mpirl.nets.factories import CustomNetwork
from mpirl.nets.mlp import MLP
from mpirl.nets.per_agent import PerAgent
from mpirl.nets.probing import probe_inputs, probing
from mpirl.nets.recurrent import RecurrentEncoder
from mpirl.policy.kinds import ACTORS, actor_class
from mpirl.policy.structure import build_structure, class_name, describe_structure, find_factory

Description = dict[str, Any]
_PROBE_ROWS = 32


def describe_actor(actor: nn.Module) -> Description:
    """Return the plain data from which `build_actor` makes an actor of the same architecture."""
    is_registered = isinstance(actor, Actor) and ACTORS.get(actor.kind) == class_name(actor)
    if isinstance(actor, Actor) and is_registered and all(map(_is_stock_part, actor.children())):
        return actor.describe()
    return {"kind": "module", "structure": describe_structure(actor)}


def build_actor(description: Description, *, allow_import: bool) -> nn.Module:
    """Build the actor that `describe_actor` described, with weights that are yet to be loaded."""
    arguments = {name: value for name, value in description.items() if name != "probe"}
    kind = arguments.pop("kind")
    if kind == "module":
        return build_structure(arguments["structure"], allow_import=allow_import)
    if source := arguments.pop("source", None):
        arguments["make_network"] = find_factory(source, allow_import=allow_import).build
    if "encoder" in arguments:
        arguments["encoder"] = _build_encoder(arguments["encoder"], allow_import)
    return assemble_actor(actor_class(kind), **arguments)


def _build_encoder(description: Description, allow_import: bool) -> Encoder:
    arguments = dict(description)
    kind = arguments.pop("kind")
    if kind == "conv":
        return ConvEncoder(**arguments)
    if kind == "users":
        return UsersEncoder(
            find_factory(arguments.pop("source"), allow_import=allow_import), **arguments
        )
    inner = arguments.pop("inner")
    return RecurrentEncoder(kind, **arguments, inner=inner and _build_encoder(inner, allow_import))


def encoders_of(description: Description) -> dict[str, Description]:
    """Return the description of each encoder within an actor, by its kind."""
    outer = description.get("encoder") or {}
    return {each["kind"]: each for each in (outer, outer.get("inner")) if each}


def has_stock_network(description: Description) -> bool:
    """Tell whether an actor is one of mpirl's classes, around the built-in MLP and encoders."""
    is_ours = description.get("kind") != "module" and "users" not in encoders_of(description)
    return is_ours and "source" not in description


def summarize_actor(description: Description) -> str:
    """Say in a few words what an actor is, for people to read."""
    if description["kind"] == "module":
        return f"a module of the class {description['structure']['']['class']}"
    network = f"layers {description['sizes']}"
    if source := description.get("source"):
        network = f"network {source['factory']} {source['kwargs'] or ''}".strip()
    encoders = [
        f"encoder {each.get('source', {}).get('factory', kind)}"
        for kind, each in encoders_of(description).items()
    ]
    return ", ".join([description["kind"], *reversed(encoders), network])


def probe_actions(actor: nn.Module, inputs: int, device: torch.device | str = "cpu") -> Tensor:
    """Return an actor's outputs, in eval mode, for a fixed test batch with `inputs` columns."""
    with probing(actor):
        return actor(probe_inputs(_PROBE_ROWS, inputs, device)).cpu().clone()


def act_alike(first: Tensor, second: Tensor, *, same_hardware: bool) -> bool:
    """Tell whether two actors' outputs on the same test batch differ by no more than rounding."""
    if first.shape != second.shape:
        return False
    tolerance = 1e-5 if same_hardware else 1e-3
    is_close = torch.isclose(first, second, tolerance, tolerance, equal_nan=True)
    differing_rows = int((~is_close).any(dim=1).sum())
    # Other hardware rounds otherwise, which may tip a near tie between discrete actions.
    return differing_rows <= (0 if same_hardware else 1)


def _is_stock_part(part: nn.Module) -> bool:
    """Tell whether a built-in actor's submodule is one that the actor's constructor rebuilds."""
    if isinstance(part, CustomNetwork):
        return part.source is not None
    if isinstance(part, Encoder):
        return class_name(part).startswith("mpirl.") and part.describe() is not None
    if isinstance(part, Actor | nn.ModuleList | EncodedNetwork | PerAgent):  # parts of parts
        return all(map(_is_stock_part, part.children()))
    return class_name(part).startswith("mpirl.") and isinstance(part, MLP)
