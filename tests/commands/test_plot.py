"""What the figures hold, read from matplotlib's own objects and from the SVG's text."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from logs import write_run
from matplotlib.figure import Figure
from runs import rows, tiny

from mpirl import UsageError
from mpirl.commands import plot
from mpirl.results.curves import Curve


@pytest.fixture
def figures(monkeypatch, tmp_path):
    """Those that have been saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: saved.append(f) or save(f, *a, **k))
    monkeypatch.chdir(tmp_path)
    return saved


def points(line):
    return line.get_xydata().T.tolist()


def test_training_ends_with_the_runs_picture(tmp_path, figures):
    run = tiny(tmp_path, grad_clip=1, save_plot=True)
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")
    *curves, times = figures[0].axes
    titles = ["Return", "Success rate", "Actor loss", "Critic loss", "Gradient norm"]
    assert [panel.get_ylabel() for panel in curves] == titles
    log = rows(tmp_path)
    assert points(curves[0].lines[0]) == [
        [r[key] for r in log] for key in ("total/steps", "test/return")
    ]
    assert 0 < sum(bar.get_width() for bar in times.patches) <= run.metrics["total/seconds"]


def test_a_run_that_logs_to_no_file_still_ends_well(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_LOG_FORMAT", "stdout")
    assert tiny(tmp_path, save_plot=True, total_timesteps=0).finished
    assert "drew no progress.png" in capsys.readouterr().out


def test_a_group_is_its_mean_and_band_as_far_as_all_seeds_go(tmp_path, figures):
    write_run(tmp_path / "a", [0, 2, 4, 9], hidden=8)
    write_run(tmp_path / "b", [0, 8], seed=1, step=200, hidden=8)
    write_run(tmp_path / "c", [1, 1], hidden=16)
    plot.main([".", "--output=deeper/figure.pdf"])
    assert (tmp_path / "deeper/figure.pdf").read_bytes().startswith(b"%PDF")
    (panel,), (legend,) = figures[0].axes, figures[0].legends
    mean, further, alone = map(points, panel.lines)
    assert (mean, further) == ([[0, 100, 200], [0, 3, 6]], [[200, 300], [4, 9]])
    assert alone == [[0, 100], [1, 1]]
    (band,) = panel.collections
    corners = set(map(tuple, band.get_paths()[0].vertices.round(1)))
    assert {(100, -9.7), (100, 15.7), (200, -19.4), (200, 31.4)} < corners
    assert panel.get_ylim() == pytest.approx((0, 9), abs=0.5)
    assert [text.get_text() for text in legend.texts] == [
        "hidden=8 (2 seeds)",
        "hidden=16 (1 seed)",
    ]
    assert " ".join(legend.get_title().get_text().split()) == (
        "Line: mean of the seeds. Band: 95% confidence interval. "
        "Thin lines: seeds that ran longer than others."
    )


def test_each_environment_gets_a_panel_and_the_axis_may_be_time(tmp_path, figures):
    for env in "AB":
        write_run(tmp_path / env, [0, 1], env=env)
    plot.main([".", "--x=seconds"])
    drawn = {panel.get_title(): points(*panel.lines) for panel in figures[0].axes}
    assert drawn == {"A": [[0, 10], [0, 1]], "B": [[0, 10], [0, 1]]}
    assert (tmp_path / "curves.png").exists()


def test_a_log_without_steps_is_drawn_against_its_episodes(tmp_path, figures):
    (tmp_path / "progress.csv").write_text(
        "epoch,test/success_rate,train/episode\n0,0,50\n1,1,100\n"
    )
    plot.main(["."])
    (panel,) = figures[0].axes
    assert (panel.get_xlabel(), points(*panel.lines)) == ("Training episodes", [[50, 100], [0, 1]])


def test_names_stay_text(tmp_path, figures):
    names = [r"$\nonsense{$", "_<b>&"]
    for name in names:
        (write_run(tmp_path / name, [0, 1]) / "params.json").unlink()
    plot.main([".", "-o", "figure.svg"])
    shown = set(ElementTree.parse("figure.svg").getroot().itertext())
    assert {f"{name} (1 seed)" for name in names} < shown


def test_a_long_log_is_averaged_and_not_sampled():
    x = np.arange(1000.0)
    thin = Curve(x, x % 2).downsampled(100)
    assert (thin.x[0], thin.x[-1], set(thin.y)) == (0, 999, {0.5})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--output=progress.csv", "use .png, .svg, .pdf"),
        ("--output=progress.csv/a.png", "cannot write to"),
        ("--key=loss", "never logged loss; it has epoch, test/return"),
        ("--x=time", "never logged time"),
    ],
)
def test_bad_input_changes_no_file(flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(run := write_run(tmp_path / "a", [0, 1]))
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(UsageError, match=message):
        plot.main([".", flag])
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_too_many_groups_are_refused(tmp_path):
    for hidden in range(33):
        write_run(tmp_path / str(hidden), [0], hidden=hidden)
    with pytest.raises(UsageError, match="33 groups"):
        plot.main([str(tmp_path)])


def test_the_command_says_one_line_and_loads_neither_torch_nor_mpi(tmp_path, mpirun):
    result = mpirun(None, "-X", "importtime", "-m", "mpirl", "plot", tmp_path)
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert (result.returncode, len(said)) == (2, 1)
    assert not re.search(r"\| +(torch|mpi4py)\b", result.stderr)


def test_a_file_that_takes_the_default_name_during_drawing_is_kept(tmp_path, monkeypatch):
    (tmp_path / "progress.csv").write_text("total/steps,test/return\n0,1\n10,2\n")
    theirs = tmp_path / "progress.png"
    savefig = Figure.savefig

    def savefig_while_the_user_writes(figure, *args, **kwargs):
        theirs.write_bytes(b"a photo")
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", savefig_while_the_user_writes)
    with pytest.raises(UsageError, match=r"so this one is .*progress-2\.png"):
        plot.main([str(tmp_path)])
    assert theirs.read_bytes() == b"a photo"
    assert (tmp_path / "progress-2.png").read_bytes().startswith(b"\x89PNG")
