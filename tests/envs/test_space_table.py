"""The table of spaces against algorithms in docs/environments.md is true."""

import re
from pathlib import Path

import pytest
from runs import last_stage
from space_envs import Mimics, point, points
from torch import nn

from mpirl import UsageError
from mpirl.nets.recurrent import RecurrentEncoder
from mpirl.rollout.vector_collector import VectorCollector

PAGE = (Path(__file__).parents[2] / "docs/environments.md").read_text()
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in re.search(r"\| Which algorithm takes it.*?\n\n", PAGE, re.DOTALL)[0].split("\n")[
        :-2
    ]
)


def has(kind):
    return lambda stage: any(isinstance(part, kind) for part in stage.policy.actor.modules())


def runs(stage):
    return True


# For each row: the environment and its options, further settings, and what shows that it is taken.
TRIALS = {
    "Box actions": (point, {"moves": "box"}, {}, runs),
    "Discrete actions": (point, {"moves": "choice"}, {}, runs),
    "MultiDiscrete or MultiBinary actions": (point, {"moves": "parts"}, {}, runs),
    "Action masks": (point, {"moves": "choice", "masks": "info"}, {}, runs),
    "Images, through convolutions": (point, {"camera": 8}, {}, has(nn.Conv2d)),
    "Hidden state, through an LSTM or a GRU": (
        point,
        {},
        {"network": "gru"},
        has(RecurrentEncoder),
    ),
    "A vector environment, in one call": (
        points,
        {},
        {},
        lambda s: isinstance(s.collector, VectorCollector),
    ),
    "A PettingZoo team": (Mimics, {}, {}, runs),
}


def is_taken(alg, row, folder):
    env, options, settings, shows = TRIALS[row]
    if alg == "dqn":
        options = ({"discrete": True} if env is Mimics else {"moves": "choice"}) | options
    brief = {"total_timesteps": 60, "total_test_rollouts": 1, "preset": None}
    try:
        return shows(last_stage(folder, alg, env=env, env_kwargs=options, **brief, **settings))
    except UsageError:
        return False


@pytest.mark.parametrize("cells", ROWS, ids=lambda cells: cells[0])
def test_a_row_of_the_table(cells, tmp_path):
    said = {
        alg: cell
        for names, cell in zip(HEADER[1:], cells[1:], strict=True)
        for alg in re.findall(r"\w+", names)
    }
    assert {alg: "yes" if is_taken(alg, cells[0], tmp_path / alg) else "no" for alg in said} == said
