"""Refuses networks that would train wrongly or leave a useless policy file, as a run starts."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.errors import UsageError, one_line
from mpirl.mpi.faults import shared
from mpirl.mpi.world import World
from mpirl.nets.factories import Ensemble, require_outputs
from mpirl.nets.models.team_actor import TeamActor
from mpirl.nets.per_agent import PerAgent
from mpirl.nets.probing import probe_inputs, probing
from mpirl.policy.actors import (
    act_alike,
    build_actor,
    describe_actor,
    has_stock_network,
    probe_actions,
)
from mpirl.policy.policy import Policy
from mpirl.policy.structure import is_local

_PERTURBATION = 0.02  # the standard deviation of the noise on the weights, in `_perturbed`
_ONE_RANK = "Use nn.LayerNorm, or run on one rank with as many --workers as you like"


def check_networks(job: Job, policy: Policy, modules: Sequence[nn.Module]) -> None:
    """Refuse a policy's actor, or any of a learner's `modules`, that mpirl cannot train rightly."""
    # Another seed than at construction, as there will be when the policy file is loaded.
    with seeded_global_rngs(job, 0):
        actor, inputs = policy.actor, policy.actor_input_size()
        require_outputs(actor, inputs, policy.actions.size, "the actor", job.device)
        actions = probe_actions(actor, inputs, job.device)
        if job.is_discrete and not ((actions == 0) | (actions == 1)).all():
            raise UsageError(
                "for discrete actions, the actor must return its choice as a one-hot row: "
                "pass your module to kit.q_network(network=factory), which does that"
            )
        _require_round_trip(job, actor, inputs)
        if job.world.size > 1:
            _require_no_batch_statistics(job, modules, {actor: inputs})


def require_own_views(policy: Policy, alg: str) -> None:
    """Refuse a team's policy in which an agent acts on what the others observe."""
    is_by_agent = any(isinstance(part, PerAgent | TeamActor) for part in policy.actor.modules())
    if policy.actions.agents[1:] and not is_by_agent:
        raise UsageError(
            f"{alg} would let each agent of the team see all the others' observations: "
            "use ppo, a2c, trpo or maddpg"
        )


def require_equal_buffers(modules: Sequence[nn.Module], world: World) -> None:
    """End a run in which a torch module's buffer differs between the ranks. Collective.

    This finds what `check_networks` cannot: it does not know the inputs of a learner's own critic.
    """
    checksums = [
        (f"{type(module).__name__}.{name}", _checksum(buffer))
        for module in modules
        if not type(module).__module__.startswith("mpirl.")
        for name, buffer in module.named_buffers(recurse=False)
    ]
    if not checksums or world.size == 1:
        return
    for on_each_rank in zip(*world.allgather(checksums), strict=True):
        if len(set(on_each_rank)) > 1:
            raise shared(_diverging_buffer(on_each_rank[0][0]))


def require_averaged_steps(optimizers: Mapping[str, object], world: World) -> None:
    """End a run in which one of torch's optimizers has let the ranks drift apart. Collective."""
    checksums = [
        (name, [_checksum(p) for group in optimizer.param_groups for p in group["params"]])
        for name, optimizer in optimizers.items()
        if isinstance(optimizer, torch.optim.Optimizer)
    ]
    if not checksums or world.size == 1:
        return
    for (name, first), *others in zip(*world.allgather(checksums), strict=True):
        if any(sums != first for _, sums in others):
            raise shared(
                UsageError(
                    f"{name} is one of torch's optimizers, which do not average gradients over "
                    "the ranks: make it with kit.optimizer(parameters, lr)"
                )
            )


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().double().numpy().tobytes())


def _diverging_buffer(name: str) -> UsageError:
    return UsageError(
        f"the buffer {name} changes with the data, so each rank would hold other values in it. "
        + _ONE_RANK
    )


def _require_no_batch_statistics(
    job: Job, modules: Sequence[nn.Module], input_sizes: dict[nn.Module, int]
) -> None:
    """Refuse BatchNorm and other data-dependent module buffers, which would differ by rank."""
    for module in modules:
        if isinstance(module, _BatchNorm):
            raise UsageError(
                f"{type(module).__name__} cannot train on several ranks, since each would "
                f"normalize by the statistics of its own part of the batch. {_ONE_RANK}"
            )
    ensembles = {module: module.sizes[0] for module in modules if isinstance(module, Ensemble)}
    for network, inputs in (input_sizes | ensembles).items():
        after = []
        for batch in probe_inputs(16, inputs, job.device).chunk(2):
            with probing(network, training=True), seeded_global_rngs(job, 0):
                network(batch)
                after.append({name: values.clone() for name, values in network.named_buffers()})
        for name, values in after[0].items():
            if not torch.equal(values, after[1][name]):
                owner, _, attribute = name.rpartition(".")
                raise _diverging_buffer(
                    f"{type(network.get_submodule(owner)).__name__}.{attribute}"
                )


def _require_round_trip(job: Job, actor: nn.Module, inputs: int) -> None:
    """Refuse an actor that would act differently once it is saved and loaded."""
    with _perturbed(actor):
        expected = probe_actions(actor, inputs, job.device)
        if not act_alike(expected, probe_actions(actor, inputs, job.device), same_hardware=True):
            raise UsageError(
                "the actor gives different actions for the same inputs in eval mode: "
                "draw random numbers only if self.training, as nn.Dropout does"
            )
        description = describe_actor(actor)
        try:
            # All that it names is the run's own code, which has been imported already.
            loaded = build_actor(description, allow_import=True).eval()
            loaded.load_state_dict({name: t.cpu() for name, t in actor.state_dict().items()})
            # A structure's plain tensors stay on the CPU, wherever the module is moved to.
            device = torch.device("cpu") if "structure" in description else job.device
            actions = probe_actions(loaded.to(device), inputs, device)
        except Exception as error:
            raise UsageError(
                f"the actor cannot be rebuilt from a policy file ({one_line(error)}). "
                + _cure(description)
            ) from error
    if not act_alike(expected, actions, same_hardware=device == job.device):
        raise UsageError(
            "the actor acts differently when it is rebuilt from a policy file. "
            + _cure(description)
        )
    for node in description.get("structure", {}).values():
        if is_local(name := node.get("class", "")):
            job.notes.append(
                f"the policy files will load only in a program that defines the class "
                f"{name.partition(':')[2]}; for `mpirl eval`, move it to the top level of a module"
            )
            break


def _cure(description: dict[str, Any]) -> str:
    """Return advice on how to change an actor so that a policy file can hold all of it."""
    nodes = description.get("structure", {}).values()
    left_out = [
        f"{node['class'].partition(':')[2]}.{name}"
        for node in nodes
        for name in node.get("left_out", ())
    ]
    by_factory = "build the network in a factory that --actor_network=module:factory names"
    if left_out:
        return (
            f"A file cannot hold {', '.join(dict.fromkeys(left_out))}. Let forward use only "
            f"submodules, tensors and plain values, or {by_factory}"
        )
    if nodes or has_stock_network(description):
        return f"A file holds no hooks or patches. Put them in a subclass, or {by_factory}"
    return "Keep each tensor that the factory draws or computes in a parameter or in a buffer"


@contextmanager
def _perturbed(network: nn.Module) -> Iterator[None]:
    """Add noise to the weights within the block, since a layer of zeros would hide the others."""
    weights = [each.detach() for each in network.parameters() if each.is_floating_point()]
    originals = [each.clone() for each in weights]
    try:
        for each in weights:
            each.add_(torch.randn_like(each), alpha=_PERTURBATION)
        yield
    finally:
        for each, original in zip(weights, originals, strict=True):
            each.copy_(original)
