"""How the time of an update, sampling included, depends on the rows of a full buffer.

`her` trains on FetchPush-v4 with its default networks, on one core. Needs an idle machine.
"""

import argparse

from contest.referee import compete, cpu_name, mpirl_entrant

UPDATES = 400  # in a turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, nargs="+", default=[1e5, 1e7])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    task = {"alg": "full_buffer:FullFromTheStart", "env": "FetchPush-v4", "block": UPDATES}
    task |= {"preset": "none", "updates_per_step": 1}
    entrants = [
        mpirl_entrant(f"{rows:,.0f}", 1, 1, buffer_size=int(rows), **task) for rows in options.rows
    ]
    results = compete(entrants, 1, options.rounds)
    first = results[entrants[0].name]["learn"]
    print(f"{cpu_name()}\n      rows  ms per update  / first  peak MB")
    for rows, got in results.items():
        milliseconds = 1e3 * got["learn"] / UPDATES
        print(f"{rows:>10} {milliseconds:14.2f} {got['learn'] / first:8.2f} {got['peak_mb']:8.0f}")


if __name__ == "__main__":
    main()
