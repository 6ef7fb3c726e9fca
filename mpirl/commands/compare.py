"""Print a table of runs' final scores, and of how soon they reached a threshold."""

from mpirl.commands.parser import Parser, number
from mpirl.commands.run_flags import ABOUT_RUNS, add_run_flags

_DESCRIPTION = f"""\
{__doc__}

  mpirl compare runs/sweep
  mpirl compare runs/sac-* runs/td3-* --threshold=-200 --format=markdown

{ABOUT_RUNS}
A group's score is the interquartile mean (the mean of the middle half) of its seeds' last values,
with a 95% confidence interval if it has two seeds or more. Steps and seconds to the threshold are
medians over the seeds. Seeds that stopped before the others get a row of their own."""


def main(arguments: list[str]) -> int:
    """Run `mpirl compare` with these command-line arguments, and return the exit status."""
    parser = Parser("compare", _DESCRIPTION)
    add_run_flags(parser)
    add_score_flags(parser)
    parser.add_argument(
        "--format",
        choices=("table", "csv", "markdown"),
        default="table",
        help="how to print the table that compares the runs; by default as aligned plain text",
    )
    args = parser.parse_args(arguments)
    from mpirl.results.comparison import compare
    from mpirl.results.groups import group_runs
    from mpirl.results.runs import find_runs, shared_scores
    from mpirl.results.table_formats import FORMATS

    runs = find_runs(args.runs)
    key = args.key or shared_scores(runs)[0]
    rows = compare(group_runs(runs, args.by), key, args.threshold, args.smooth, args.direction)
    print(FORMATS[args.format](rows), end="")
    return 0


def add_score_flags(parser: Parser) -> None:
    """Add the flags that say how runs are scored, which `compare` and `sweep` share."""
    parser.add_argument(
        "--key",
        help="the logged value to compare runs by, such as test/return; by default the test "
        "success rate, or the test return if the task reports no success",
    )
    parser.add_argument(
        "--threshold",
        type=number(float),
        metavar="SCORE",
        help="also report after how many steps and seconds the runs first reached this score; "
        "for a success rate it is 0.9 by default",
    )
    parser.add_argument(
        "--direction",
        choices=("maximize", "minimize"),
        help="whether a higher or a lower value of --key is better; needed only for keys other "
        "than returns, success rates, errors and losses",
    )
