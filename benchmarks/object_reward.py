"""The time of an update of `ddpg_bd`, its auxiliary reward included, over that of `her`.

Both train on FetchPush-v4 with the `push` preset, on one core. Needs an idle machine.
"""

import argparse
import contextlib
import io
import tempfile

from contest.referee import compete, cpu_name, mpirl_entrant

import mpirl

UPDATES = 400  # in a turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--object_hidden", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    task = {"env": "FetchPush-v4", "preset": "push", "block": UPDATES, "updates_per_step": 1}
    entrants = [mpirl_entrant("her", 1, 1, alg="her", **task)]
    with tempfile.TemporaryDirectory() as folder:
        for width in options.object_hidden:
            brief = {"object_timesteps": 1000, "inverse_updates": 100, "num_timesteps": 0}
            brief |= {"n_test_rollouts": 0, "log_path": f"{folder}/{width}"}
            with contextlib.redirect_stdout(io.StringIO()):
                model = str(mpirl.train("ddpg_bd", object_hidden=width, **brief).path)
            name = f"ddpg_bd, object_hidden={width}"
            entrants.append(mpirl_entrant(name, 1, 1, alg="ddpg_bd", object_model=model, **task))
        results = compete(entrants, 1, options.rounds)
    print(f"{cpu_name()}\n{'':28}ms per update  / her")
    for name, got in results.items():
        ratio = got["learn"] / results["her"]["learn"]
        print(f"{name:28}{1e3 * got['learn'] / UPDATES:13.2f} {ratio:6.2f}")


if __name__ == "__main__":
    main()
