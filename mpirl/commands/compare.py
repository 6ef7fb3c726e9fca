"""Tabulate runs' final scores, and how soon they reached a threshold."""

from mpirl.commands.parser import Parser, number
from mpirl.commands.run_flags import ABOUT_RUNS, add_run_flags

_DESCRIPTION = f"""\
{__doc__}

  mpirl compare runs/sweep
  mpirl compare runs/sac-* runs/td3-* --threshold=-200 --format=markdown

{ABOUT_RUNS}
A group's score is the interquartile mean of its seeds' last values, with a 95% bootstrap interval
from two seeds on. Steps and seconds to the threshold are medians over the seeds."""


def main(arguments: list[str]) -> int:
    parser = Parser("compare", _DESCRIPTION)
    add_run_flags(parser)
    add_score_flags(parser)
    parser.add_argument("--format", choices=("table", "csv", "markdown"), default="table")
    asked = parser.parse_args(arguments)
    from mpirl.results.comparison import FORMATS, compare
    from mpirl.results.groups import group_runs
    from mpirl.results.runs import find_runs, shared_scores

    runs = find_runs(asked.runs)
    key = asked.key or shared_scores(runs)[0]
    rows = compare(group_runs(runs, asked.by), key, asked.threshold, asked.smooth)
    print(FORMATS[asked.format](rows), end="")
    return 0


def add_score_flags(parser: Parser) -> None:
    parser.add_argument(
        "--key", help="the logged score; by default the test success rate, or else the test return"
    )
    parser.add_argument(
        "--threshold",
        type=number(float),
        metavar="SCORE",
        help="report when a run first scored this or more; 0.9 for a success rate unless given",
    )
