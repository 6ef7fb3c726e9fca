import math
import re
import sys
import time

import numpy as np
import pytest
import torch

from mpirl import logger
from mpirl.errors import UsageError


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_row_holds_last_values_and_means_and_is_cleared(tmp_path):
    logger.configure(tmp_path, [])
    logger.logkvs({"last": 1, "gone": 1})
    logger.record_tabular("last", 2)
    logger.logkv("gone", None)
    logger.logkv_mean("mean", 10, count=2)
    logger.logkv_mean("mean", torch.tensor(19.0))
    logger.logkv_mean("mean", math.nan, count=0)
    for _ in range(3):
        logger.logkv_mean("constant", 0.1)
    for value in (math.inf, 1):
        logger.logkv_mean("infinite", value)
    expected = {"last": 2, "mean": 13, "constant": 0.1, "infinite": math.inf}
    assert logger.getkvs() == expected
    assert logger.dump_tabular() == expected
    logger.logkv_mean("mean", 1)
    assert logger.dumpkvs() == {"mean": 1}
    assert names(tmp_path) == []


def test_values_become_plain_when_they_are_logged(tmp_path):
    logger.configure(tmp_path, [])
    tensor = torch.tensor(0.5)
    logger.logkvs({"a": np.int64(3), "b": tensor, "c": np.True_, "d": np.arange(2), "e": "7"})
    tensor += 1
    assert repr(list(logger.dumpkvs().values())) == "[3, 0.5, 1, '[0 1]', '7']"


def test_a_mean_refuses_what_it_cannot_average(tmp_path):
    logger.configure(tmp_path, [])
    with pytest.raises(TypeError, match="'loss' needs a single number"):
        logger.logkv_mean("loss", torch.ones(2))
    with pytest.raises(ValueError, match="0 or more"):
        logger.logkv_mean("loss", 1, count=-1)


def test_levels_filter_text(tmp_path, capsys):
    logger.configure(tmp_path, ["stdout"])
    for level in (None, logger.DEBUG, logger.WARN, logger.ERROR, logger.DISABLED):
        if level:
            logger.set_level(level)
        for say in (logger.debug, logger.info, logger.warn, logger.error):
            say(say.__name__[0])
    assert capsys.readouterr().out.replace("\n", "") == "iwe" + "diwe" + "we" + "e"


def test_profiling_adds_up_seconds(tmp_path):
    logger.configure(tmp_path, [])

    @logger.profile("nap")
    def nap():
        time.sleep(0.02)
        return "rested"

    start = time.perf_counter()
    assert [nap(), nap()] == ["rested"] * 2
    with pytest.raises(KeyError), logger.profile_kv("nap"):
        time.sleep(0.02)
        raise KeyError
    assert 0.06 <= logger.dumpkvs()["wait_nap"] <= time.perf_counter() - start


def test_a_scope_gives_back_the_outer_logger_after_an_exception(tmp_path):
    logger.configure(tmp_path / "outer", [])
    logger.logkv("outer", 1)
    with pytest.raises(KeyError), logger.scoped_configure(tmp_path / "inner", []):
        assert (logger.get_dir(), logger.getkvs()) == (str(tmp_path / "inner"), {})
        raise KeyError
    assert (logger.get_dir(), logger.getkvs()) == (str(tmp_path / "outer"), {"outer": 1})


def test_the_default_logger_needs_neither_torch_nor_mpi(tmp_path, mpirun):
    script = """
import sys
from mpirl import logger
logger.logkv("a", 1)
logger.configure("other", ["tensorboard"])
logger.logkv("b", 2)
logger.dumpkvs()
logger.reset()
assert logger.dumpkvs() == {"a": 1}
assert not {"torch", "tensorflow", "pandas", "mpi4py.MPI"} & set(sys.modules)
"""
    job = mpirun(None, "-c", script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert job.returncode == 0, job.stderr
    (folder,) = tmp_path.glob("openai-*")
    assert re.fullmatch(r"openai-\d{4}(-\d\d){5}-\d{6}", folder.name)
    assert names(folder) == ["log.txt", "progress.csv"]
    assert job.stdout.startswith(f"Logging to {folder}\n") and "| a | 1 " in job.stdout


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OPENAI_LOG_FORMAT": "json, csv,"}, ["progress.csv", "progress.json"]),
        ({"OPENAI_LOG_FORMAT": ""}, []),
        ({"PMI_RANK": "1"}, ["log-rank001.txt"]),
        ({"OMPI_COMM_WORLD_RANK": "12", "OPENAI_LOG_FORMAT_MPI": "tensorboard"}, ["tb-rank012"]),
    ],
)
def test_variables_choose_the_folder_and_the_files(tmp_path, monkeypatch, variables, expected):
    for name, value in (variables | {"HOME": str(tmp_path), "OPENAI_LOGDIR": "~/a/b"}).items():
        monkeypatch.setenv(name, value)
    assert logger.default_directory() == str(tmp_path / "a/b")
    assert names(tmp_path) == []
    logger.configure()
    assert names(tmp_path / "a/b") == expected


def test_arguments_beat_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_LOGDIR", str(tmp_path / "unused"))
    monkeypatch.setenv("OPENAI_LOG_FORMAT", "json")
    logger.configure(tmp_path, ["csv"], log_suffix="-eval")
    assert names(tmp_path) == ["progress-eval.csv"]


@pytest.mark.parametrize("variable", ["OPENAI_LOG_FORMAT", "OPENAI_LOG_FORMAT_MPI"])
def test_an_unknown_format_touches_nothing(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "csv,xml")
    for refuse in (logger.check_formats, lambda: logger.configure(tmp_path / "run")):
        with pytest.raises(UsageError, match=f"'xml' in {variable};"):
            refuse()
    with pytest.raises(ValueError, match="'yaml'"):
        logger.configure(tmp_path / "run", ["csv", "yaml"])
    assert names(tmp_path) == []


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match=r"mpirl\[tensorboard\]"):
        logger.configure(tmp_path, ["csv", "tensorboard"])
    for read in (logger.read_csv, logger.read_json, logger.read_tb):
        with pytest.raises(UsageError, match=r"mpirl\[pandas\]"):
            read(tmp_path)
    assert names(tmp_path) == []


def test_a_file_in_place_of_the_folder_is_bad_input(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(UsageError, match="cannot write logs to"):
        logger.configure(tmp_path / "run")
