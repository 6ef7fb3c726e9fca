"""The registry of the actor and memory classes that policy files refer to by a short `kind`.

A class is imported only when a file asks for it, so that loading one method's policy does not
load every other method's model. Files hold these names, so they must never change.
"""

from pkgutil import resolve_name

from mpirl.nets.actor_critic import Actor
from mpirl.nets.policy_state import PolicyState

ACTORS = {
    "tanh": "mpirl.nets.actor_critic:Actor",
    "tanh_gaussian": "mpirl.nets.actor_critic:GaussianActor",
    "q": "mpirl.nets.q_network:QNetwork",
    "gaussian": "mpirl.nets.stochastic:Gaussian",
    "categorical": "mpirl.nets.stochastic:Categorical",
    "tanh_team": "mpirl.nets.models.team_actor:TeamActor",
    "tanh_gaussian_given_z": "mpirl.nets.models.conditioned:ConditionedActor",
}
POLICY_STATES = {
    "recurrent": "mpirl.nets.recurrent:RecurrentState",
    "subgoals": "mpirl.nets.models.trajectories:Subgoals",
    "task_belief": "mpirl.nets.models.task_belief:TaskBelief",
    "goal_setter": "mpirl.nets.models.task_belief:GoalSetter",
    "neural_process": "mpirl.nets.models.neural_process:NeuralProcess",
}


def actor_class(kind: str) -> type[Actor]:
    """Import and return the actor class that a policy file names by this `kind`."""
    return resolve_name(ACTORS[kind])


def policy_state_class(kind: str) -> type[PolicyState]:
    """Import and return the class of a policy's memory that a file names by this `kind`."""
    return resolve_name(POLICY_STATES[kind])
