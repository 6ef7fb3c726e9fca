import json
import time
from contextlib import closing

import numpy as np
import pytest

from mpirl import logger
from mpirl.errors import UsageError
from mpirl.logger.monitor import MonitorFile


def test_stable_baselines3_reads_open_monitor_files(tmp_path):
    from stable_baselines3.common.monitor import load_results

    path, start = tmp_path / "0.0.monitor.csv", time.time()
    with closing(MonitorFile(path, "Reach-v0", ["is_success", "why"])) as monitor:
        episode = monitor.write(np.float32(-2.5), 50, {"is_success": np.True_, "other": 1})
        monitor.write(1e-9, 3, {"why": "fell, hard"})
        frame = load_results(str(tmp_path))
    assert 0 <= episode["t"] <= time.time() - start
    assert episode == {"r": -2.5, "l": 50, "t": round(episode["t"], 6), "is_success": 1}
    assert frame["r"].tolist() == [-2.5, 1e-9] and frame["l"].tolist() == [50, 3]
    assert frame["why"][1] == "fell, hard" and np.isnan(frame["is_success"][1])
    comment, header = path.read_text().splitlines()[:2]
    assert comment.startswith("# {") and header == "r,l,t,is_success,why"
    assert json.loads(comment[1:]) == {"t_start": pytest.approx(start, abs=5), "env_id": "Reach-v0"}


def record(path, returns, **options):
    with closing(MonitorFile(path, "Reach-v0", **options)) as monitor:
        for episode_return in returns:
            monitor.write(episode_return, 1, {})
        return monitor.size()


def test_reopening_appends_or_cuts_back_and_keeps_the_start(tmp_path):
    path = tmp_path / "0.0.monitor.csv"
    size = record(path, [1])
    saved = path.read_bytes()
    record(path, [2])
    assert logger.read_csv(path)["r"].tolist() == [1, 2]
    assert record(path, [], keep_bytes=size) == len(saved)
    record(path, [3], keep_bytes=size)
    assert logger.read_csv(path)["r"].tolist() == [1, 3]
    assert path.read_bytes().startswith(saved)


@pytest.mark.parametrize(("left", "expected"), [(None, [3]), (0, [3]), (9, [3]), (-2, [1, 3])])
def test_a_missing_or_shorter_file_does_not_stop_a_resume(tmp_path, left, expected):
    path = tmp_path / "0.0.monitor.csv"
    size = record(path, [1, 2])
    if left is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:left])
    record(path, [3], keep_bytes=size)
    assert logger.read_csv(path)["r"].tolist() == expected


def test_other_columns_are_refused(tmp_path):
    path = tmp_path / "0.0.monitor.csv"
    size = record(path, [1])
    with pytest.raises(UsageError, match="columns are not r,l,t,cost"):
        MonitorFile(path, "Reach-v0", ["cost"])
    assert path.stat().st_size == size
