"""Made-up run folders, whose numbers a test chooses."""

import json


def write_run(folder, returns, seed=0, step=100, **settings):
    """Row i has `step` * i steps and 10 * i seconds."""
    folder.mkdir(parents=True)
    params = {"format_version": 1, "alg": "sac", "env": "Pendulum-v1", "seed": seed} | settings
    (folder / "params.json").write_text(json.dumps(params))
    lines = [f"{i},{value},{10.0 * i},{step * i}\n" for i, value in enumerate(returns)]
    header = "epoch,test/return,total/seconds,total/steps\n"
    (folder / "progress.csv").write_text(header + "".join(lines))
    return folder
