"""Describes an actor network for a policy file, and rebuilds it, be it mpirl's or the user's.

The file's entry "network" has one of three forms:

- One of mpirl's actors: its `kind`, and the arguments of its class.
- The same with a network from a factory: "source" adds the factory's name and arguments.
- Any other module: the kind "module", with its `structure` as data.

The last two run code that may change after the file is written. So the file also holds what the
actor gave for a few fixed inputs, and loading checks that it still does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.conv import ImageEncoder
from mpirl.nets.factories import CustomNetwork
from mpirl.nets.mlp import MLP
from mpirl.nets.probing import probe_inputs, probing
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
    source = arguments.pop("source", None)
    actor = actor_class(kind)(**arguments)
    if source is not None:
        factory = find_factory(source, allow_import=allow_import)
        actor.use_network(factory.build(actor.mlp.sizes[0], actor.mlp.sizes[-1]))
    return actor


def has_stock_network(description: Description) -> bool:
    """Tell whether an actor is one of mpirl's classes around the built-in MLP."""
    return description.get("kind") != "module" and "source" not in description


def summarize_actor(description: Description) -> str:
    """Say in a few words what an actor is, for people to read."""
    if description["kind"] == "module":
        return f"a module of the class {description['structure']['']['class']}"
    if source := description.get("source"):
        return (
            f"{description['kind']}, network {source['factory']} {source['kwargs'] or ''}".strip()
        )
    return f"{description['kind']}, layers {description['sizes']}"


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
    if isinstance(part, Actor | nn.ModuleList):  # the members of a team
        return all(map(_is_stock_part, part.children()))
    is_ours = class_name(part).startswith("mpirl.")
    return type(part) is nn.Identity or (is_ours and isinstance(part, MLP | ImageEncoder))
