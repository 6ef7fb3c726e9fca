"""What a callback logs lands in the row that it was called with."""

import json

import pytest
from runs import rows, tiny

import mpirl
from mpirl import logger
from mpirl.mpi.world import get_world

BRIEF = {"total_test_rollouts": 0, "total_timesteps": 96}


def log_the_epoch(row):
    logger.logkv("mine", row["epoch"] + get_world().rank)
    return row["epoch"] == 1


def test_a_value_lands_in_its_own_row_of_every_format_also_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_LOG_FORMAT", "csv,json")
    assert tiny(tmp_path, callback=log_the_epoch, **BRIEF).metrics["mine"] == 1
    tiny(tmp_path, callback=log_the_epoch, resume=True, **BRIEF)
    lines = (tmp_path / "progress.json").read_text().splitlines()
    for table in (rows(tmp_path), map(json.loads, lines)):
        assert [(row["epoch"], row["mine"]) for row in table] == [(0, 0), (1, 1), (2, 2)]


def test_the_row_is_written_even_if_the_callback_raises(tmp_path):
    with pytest.raises(ZeroDivisionError):
        tiny(tmp_path, callback=lambda row: 1 / row["epoch"], **BRIEF)
    assert [row["epoch"] for row in rows(tmp_path)] == [0]


@pytest.mark.slow
def test_one_rank_alone_may_have_a_callback(tmp_path):
    def train():
        callback = log_the_epoch if get_world().rank == 1 else None
        return tiny(tmp_path, callback=callback, **BRIEF).metrics["mine"]

    assert mpirl.launch(train, 2, timeout=200) == [2, 2]
    assert [row["mine"] for row in rows(tmp_path)] == [1, 2]
