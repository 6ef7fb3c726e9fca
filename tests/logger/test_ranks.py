import tempfile
from pathlib import Path

import pytest

from mpirl import logger


@pytest.mark.mpi(ranks=[2, 3])
def test_known_weighted_means_in_one_folder(comm, mpi_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    logger.configure(comm=comm)
    samples = [{"a": [9, 11], "b": [20] * 3}, {"a": [19], "c": [41, 42, 43]}, {}][comm.rank]
    for key, values in samples.items():
        for value in values:
            logger.logkv_mean(key, value)
    assert logger.dumpkvs() == ({} if comm.rank else {"a": 13, "b": 20, "c": 42})

    logger.logkv("epoch", 7)
    if comm.rank == 0:
        logger.logkv("a", 1)
    elif comm.rank == 1:
        logger.logkv_mean("a", 5, count=3)
    logger.dumpkvs()
    comm.Barrier()
    (folder,) = tmp_path.glob("openai-*")
    assert Path(logger.get_dir()) == folder
    assert (folder / "progress.csv").read_text() == "a,b,c,epoch\n13.0,20.0,42.0,\n4.0,,,7\n"
    assert len(list(folder.glob("log*.txt"))) == mpi_ranks
    assert "|" not in (folder / "log-rank001.txt").read_text()


@pytest.mark.mpi(ranks=2)
def test_ranks_log_alone_until_they_get_a_comm(comm, tmp_path):
    logger.configure(tmp_path, ["csv"])
    logger.logkv("rank", comm.rank)
    logger.dumpkvs()
    logger.set_comm(comm)
    logger.logkv("rank", comm.rank)
    logger.dumpkvs()
    comm.Barrier()
    assert (tmp_path / "progress.csv").read_text() == "rank\n0\n0.5\n"
    assert (tmp_path / "progress-rank001.csv").read_text() == "rank\n1\n"


@pytest.mark.mpi(ranks=3)
def test_resuming_on_the_same_fewer_and_more_ranks(comm, tmp_path):
    def resumed(state, ranks):
        """Resume on the first `ranks` ranks, and return the state there and the next row."""
        group = comm.Split(comm.rank < ranks)
        result = None
        if comm.rank < ranks:
            logger.configure(tmp_path, ["log", "csv"], group)
            logger.get_current().load_state_dict(state)
            result = logger.get_current().state_dict(), logger.dumpkvs()
        return comm.allgather(result)[0]

    logger.configure(tmp_path, ["log", "csv"], comm)
    logger.log("before")
    logger.logkv("epoch", 4)
    logger.logkv_mean("loss", [0.1, 0.7, 1 / 3][comm.rank], count=comm.rank + 1)
    logger.logkv_mean(f"only_{comm.rank}", comm.rank)
    state = logger.get_current().state_dict()
    assert comm.allgather(repr(state)) == [repr(state)] * 3
    logger.log("after")
    row = comm.bcast(logger.dumpkvs())
    assert row["loss"] == pytest.approx(2.5 / 6)

    state_of_two, row_of_two = resumed(state, 2)
    assert row_of_two == pytest.approx(row)
    assert (tmp_path / "log-rank002.txt").read_text() == "before\n"
    comm.Barrier()
    assert resumed(state_of_two, 3)[1] == pytest.approx(row)
    assert resumed(state, 3) == (state, row)
    assert (tmp_path / "progress.csv").read_text().count("\n") == 2
