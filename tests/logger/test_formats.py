import csv
import io
import json
import math
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

from mpirl import logger


def dump(*rows):
    for row in rows:
        logger.logkvs(row)
        logger.dumpkvs()


def test_the_table_sorts_without_case_and_keeps_keys_whole(tmp_path, capsys):
    logger.configure(tmp_path, ["stdout", "log"])
    logger.log("took", 3, "s")
    dump({"B": 1234.5, "a_key_that_is_longer_than_thirty": 2, "c": "x" * 40}, {})
    expected = """\
took 3 s
---------------------------------------------------------------------
| a_key_that_is_longer_than_thirty | 2                              |
| B                                | 1.23e+03                       |
| c                                | xxxxxxxxxxxxxxxxxxxxxxxxxxx... |
---------------------------------------------------------------------
"""
    assert capsys.readouterr().out == expected
    assert (tmp_path / "log.txt").read_text() == expected


def test_a_table_is_one_write_that_goes_above_a_progress_bar(tmp_path, monkeypatch):
    writes = []

    class Terminal(io.StringIO):
        def write(self, text):
            writes.append(text)

    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(sys, "stderr", Terminal())
    logger.configure(tmp_path, ["stdout"])
    with tqdm(total=5, desc="training"):
        dump({"a": 1})
    table = writes.index("-" * 16 + "\n| a | 1        |\n" + "-" * 16 + "\n")
    assert "".join(writes[:table]).endswith(" \r")
    assert "training" in "".join(writes[table:])


def test_csv_adds_columns_and_keeps_ints_floats_and_text(tmp_path):
    logger.configure(tmp_path, ["csv"])
    dump({"z": 2**53 + 1, "m": 0.1 + 0.2}, {"a": 'x,"y"', "m": -1.0}, {"a": "=1+1", "m": math.nan})
    assert (tmp_path / "progress.csv").read_text().splitlines() == [
        "m,z,a",
        "0.30000000000000004,9007199254740993,",
        '-1.0,,"x,""y"""',
        'nan,,"\'=1+1"',
    ]
    assert pd.read_csv(tmp_path / "progress.csv")["a"][1] == 'x,"y"'
    assert logger.read_csv(tmp_path / "progress.csv")["m"][0] == pytest.approx(0.1 + 0.2, 1e-15)


TEXT = st.text("a1é#,\"'\n\r =-@", max_size=4)
ROWS = st.dictionaries(TEXT, st.integers() | st.floats() | TEXT, min_size=1, max_size=3)


@given(rows=st.lists(ROWS, min_size=1, max_size=6), data=st.data())
def test_csv_holds_any_rows_and_goes_back_to_any_of_them(tmp_path_factory, rows, data):
    def shown(value):
        if not isinstance(value, str):
            return repr(value)
        return "'" + value if value.lstrip("'").startswith(("=", "-", "@", "\r")) else value

    path = tmp_path_factory.mktemp("csv") / "progress.csv"
    history = []
    for row in rows:
        logger.configure(path.parent, ["csv"])
        history.append((logger.get_current().state_dict(), path.read_bytes()))
        dump(row)
    with path.open(newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file, strict=True)
    assert sorted(header) == sorted({shown(key) for row in rows for key in row})
    for row, line in zip(rows, lines, strict=True):
        cells = {shown(key): shown(value) for key, value in row.items()}
        assert line == [cells.get(column, "") for column in header]

    state, content = data.draw(st.sampled_from(history))
    logger.get_current().load_state_dict(state)
    assert path.read_bytes() == content


def test_json_stays_valid_without_finite_numbers(tmp_path):
    logger.configure(tmp_path, ["json"])
    dump({"n": 3, "x": 0.1 + 0.2, "s": "a\nb"}, {"n": math.inf, "x": math.nan})
    first, second = (tmp_path / "progress.json").read_text().splitlines()
    assert first == r'{"n": 3, "s": "a\nb", "x": 0.30000000000000004}'
    assert json.loads(second) == {"n": None, "x": None}
    assert logger.read_json(tmp_path / "progress.json")["x"][0] == 0.1 + 0.2


def test_tensorboard_reads_the_events(tmp_path):
    logger.configure(tmp_path, ["tensorboard"])
    dump({"test/return": 1.5, "note": "text"}, {"epoch": 7}, {"test/return": -2})
    events = EventAccumulator(str(tmp_path / "tb")).Reload()
    assert events.Tags()["scalars"] == ["test/return", "epoch"]
    assert [(e.step, e.value) for e in events.Scalars("test/return")] == [(1, 1.5), (3, -2)]
    frame = logger.read_tb(tmp_path / "tb").fillna(0)
    assert frame.to_dict("list") == {"epoch": [0, 7, 0], "test/return": [1.5, 0, -2]}


def test_a_new_logger_continues_files_that_were_cut_short(tmp_path):
    def columns():
        frames = [
            logger.read_csv(tmp_path / "progress.csv"),
            logger.read_json(tmp_path / "progress.json"),
            logger.read_tb(tmp_path / "tb"),
        ]
        return [frame["a"].tolist() for frame in frames]

    formats = ["log", "csv", "json", "tensorboard"]
    logger.configure(tmp_path, formats)
    dump({"a": 1}, {"a": 2, "b": "two\nlines"})
    logger.log("last words")
    for path in tmp_path.rglob("*.*"):
        path.write_bytes(path.read_bytes()[:-3])
    assert columns() == [[1]] * 3
    logger.configure(tmp_path, formats)
    dump({"a": 3})
    assert columns() == [[1, 3]] * 3
    assert "\nlast wor\n---" in (tmp_path / "log.txt").read_text()
