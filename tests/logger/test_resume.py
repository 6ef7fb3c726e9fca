import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpirl import logger

FORMATS = ["log", "csv", "json", "tensorboard"]


def contents(folder):
    files = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    events = EventAccumulator(str(folder / "tb"), purge_orphaned_data=False).Reload()
    for tag in events.Tags()["scalars"]:
        files[tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    return files


def run(steps):
    for step in steps:
        logger.logkv_mean("loss", 1 / (step + 3), count=step + 1)
        logger.logkv(f"from_{step // 4}", step)
        if step % 3 == 2:
            logger.log("step", step)
            logger.dumpkvs()


@pytest.mark.parametrize("saved_at", [None, 0, 5, 6])
def test_a_killed_and_resumed_log_equals_an_unbroken_one(tmp_path, saved_at):
    logger.configure(tmp_path / "unbroken", FORMATS)
    run(range(12))

    logger.configure(tmp_path / "killed", FORMATS)
    run(range(saved_at or 0))
    state = {} if saved_at is None else json.loads(json.dumps(logger.get_current().state_dict()))
    run(range(saved_at or 0, 18))
    for path in (tmp_path / "killed").rglob("*.*"):
        path.write_bytes(path.read_bytes()[:-3])

    logger.configure(tmp_path / "killed", FORMATS)
    logger.get_current().load_state_dict(state)
    run(range(saved_at or 0, 12))
    assert len(contents(tmp_path / "unbroken")["loss"]) == 4
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")


def test_files_that_were_lost_or_shortened_do_not_stop_a_resume(tmp_path):
    logger.configure(tmp_path, FORMATS)
    run(range(6))
    state = logger.get_current().state_dict()
    for path in list(tmp_path.rglob("*.*")):
        path.unlink()
    (tmp_path / "log.txt").write_text("short\n")
    logger.configure(tmp_path, FORMATS)
    logger.get_current().load_state_dict(state)
    run(range(6, 9))
    assert (tmp_path / "log.txt").read_text().startswith("short\nstep 8\n")
    assert logger.read_csv(tmp_path / "progress.csv")["from_2"].tolist() == [8]
    assert contents(tmp_path)["from_2"] == [(3, 8)]


def test_formats_may_change_between_runs(tmp_path):
    logger.configure(tmp_path, ["json"])
    run(range(3))
    logger.configure(tmp_path, ["csv"])
    run(range(3))
    state = logger.get_current().state_dict()
    run(range(3, 6))
    logger.configure(tmp_path, ["json"])
    logger.get_current().load_state_dict(state)
    assert len(logger.read_csv(tmp_path / "progress.csv")) == 1
    assert len(logger.read_json(tmp_path / "progress.json")) == 1
