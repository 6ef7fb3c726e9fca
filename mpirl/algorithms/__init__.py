"""The registry that finds an algorithm by its name, and imports it only when it is asked for."""

from importlib import import_module
from typing import Any

from mpirl.errors import UsageError, one_line
from mpirl.settings import Settings

ALGORITHMS = {
    "her": "mpirl.algorithms.her:HER",
    "ddpg": "mpirl.algorithms.ddpg:DDPG",
    "sac": "mpirl.algorithms.sac:SAC",
    "xqc": "mpirl.algorithms.xqc:XQC",
    "sac_v": "mpirl.algorithms.sac_v:ValueSAC",
    "td3": "mpirl.algorithms.td3:TD3",
    "ddpg_bd": "mpirl.algorithms.objects.ddpg_bd:DDPGBD",
    "maddpg": "mpirl.algorithms.objects.maddpg:MADDPG",
    "maddpg_r": "mpirl.algorithms.objects.maddpg:ReducedMADDPG",
    "maddpg_rae": "mpirl.algorithms.objects.maddpg:EstimatingMADDPG",
    "maddpg_bd": "mpirl.algorithms.objects.maddpg:MADDPGBD",
    "follow_object": "mpirl.algorithms.objects.follow_object:FollowObject",
    "dqn": "mpirl.algorithms.dqn:DQN",
    "dqfd": "mpirl.algorithms.dqfd:DQfD",
    "bc": "mpirl.algorithms.bc:BC",
    "dynamics": "mpirl.algorithms.dynamics:Dynamics",
    "ppo": "mpirl.algorithms.ppo:PPO",
    "a2c": "mpirl.algorithms.a2c:A2C",
    "trpo": "mpirl.algorithms.trpo:TRPO",
    "icm": "mpirl.algorithms.curiosity.icm:CuriousTRPO",
    "ppo_bd": "mpirl.algorithms.objects.ppo_bd:PPOBD",
    "cem": "mpirl.algorithms.cem:CEM",
    "pearl": "mpirl.algorithms.meta.pearl:PEARL",
    "pearl_finetune": "mpirl.algorithms.meta.finetune:FinetunedPEARL",
    "pearl_hierarchy": "mpirl.algorithms.meta.hierarchy:HierarchicalPEARL",
    "np_rl": "mpirl.algorithms.meta.np_rl:NeuralProcessRL",
}
# The files, beside policies, that some algorithms add to a run folder.
MODEL_FILES = (
    "curiosity_model.pt",
    "dynamics_model.pt",
    "object_model.pt",
    "pearl_model.pt",
    "process_model.pt",
)
BASELINES_NAMES = {"ppo2": "ppo", "trpo_mpi": "trpo", "deepq": "dqn"}


def find_algorithm(source: object) -> tuple[str, type[Settings]]:
    """Return an algorithm's name and settings class, given its name, `module:Class` or class."""
    if isinstance(source, type):
        name, algorithm = f"{source.__module__}:{source.__qualname__}", source
    else:
        name = BASELINES_NAMES.get(str(source), str(source))
        algorithm = _load(name)
    if not (isinstance(algorithm, type) and issubclass(algorithm, Settings)):
        raise UsageError(f"{name} is no algorithm: derive it from mpirl.extend.OffPolicySettings")
    if "__dataclass_fields__" not in vars(algorithm):
        raise UsageError(f"the algorithm {name} needs @dataclass(frozen=True, kw_only=True)")
    return name, algorithm


def origin_of(algorithm: type[Settings]) -> str | None:
    """Return the name of the built-in algorithm that a class is, derives from or is `based_on`.

    Return None if there is none.
    """
    built_in = {location: name for name, location in ALGORITHMS.items()}
    for base in algorithm.__mro__:
        location = f"{base.__module__}:{base.__qualname__}"
        if location in built_in:
            return built_in[location]
        if "based_on" in vars(base):
            named = vars(base)["based_on"]
            if named is None:
                return None
            origin = BASELINES_NAMES.get(str(named), str(named))
            if origin not in ALGORITHMS:
                raise UsageError(
                    f"{location} has based_on = {named!r}, which is no built-in algorithm: "
                    f"use one of {', '.join(ALGORITHMS)}, or None for no presets"
                )
            return origin
    return None


def _load(name: str) -> Any:
    module, colon, class_name = ALGORITHMS.get(name, name).partition(":")
    if not colon:
        raise UsageError(f"unknown algorithm {name}; use {', '.join(ALGORITHMS)} or module:Class")
    try:
        return getattr(import_module(module), class_name)
    except Exception as error:
        problem = f"cannot load the algorithm {name}: {one_line(error)}"
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            problem += "; start in the directory of its file, or add that one to PYTHONPATH"
        raise UsageError(problem) from error
