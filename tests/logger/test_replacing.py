import pytest

from mpirl.errors import UsageError
from mpirl.files import never, replacing, writing


def test_the_new_file_appears_at_the_end_with_the_usual_permissions(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    mode = path.stat().st_mode
    with replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", mode)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_writers_that_may_not_replace_both_files_are_kept(tmp_path):
    path = tmp_path / "data.npz"
    with (
        pytest.raises(UsageError, match=r"this one is .*data-2\.npz"),
        writing(path, never) as slow,
    ):
        slow.write(b"slow")
        with writing(path, never) as fast:
            fast.write(b"fast")
    kept = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert kept == {"data.npz": b"fast", "data-2.npz": b"slow"}


def test_a_change_of_directory_while_writing_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with replacing("clip.gif") as file:
        monkeypatch.chdir("elsewhere")
        file.write(b"frames")
    assert (tmp_path / "clip.gif").read_bytes() == b"frames"
