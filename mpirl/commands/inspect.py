"""Summarize a dataset, a policy or a run."""

import json
import zipfile
from pathlib import Path
from typing import Any

from mpirl.commands.local_imports import allow_local_imports
from mpirl.commands.parser import Parser, user_path
from mpirl.commands.policy_flags import add_consent_flag
from mpirl.errors import UsageError

Facts = dict[str, Any]


def main(arguments: list[str]) -> int:
    """Run `mpirl inspect` with these command-line arguments, and return the exit status."""
    parser = Parser("inspect", __doc__)
    parser.add_argument(
        "path",
        type=user_path,
        metavar="PATH",
        help="the dataset file, policy file or run folder to summarize",
    )
    add_consent_flag(parser)
    args = parser.parse_args(arguments)
    path = args.path
    if path.is_dir():
        facts = _run(path)
    elif _is_torch_file(path):
        facts = _policy(path, allow_import=args.allow_import)
    else:
        facts = _dataset(path)
    for name, value in facts.items():
        print(f"{name:19}{value}")
    return 0


def _is_torch_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.suffix == ".pt"
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def _spread(values: Any) -> str:
    return f"{values.mean():.5g}, from {values.min():.5g} to {values.max():.5g}"


def _observations(layout: Any) -> str:
    return ", ".join(
        f"{'.'.join(map(str, leaf.path))} {leaf.dtype}{list(leaf.shape)}".strip()
        for leaf in layout.leaves
    )


def _dataset(path: Path) -> Facts:
    import numpy as np

    from mpirl.datasets.files import load_episodes

    episodes = load_episodes(path)
    starts = np.append(0, episodes.ends[:-1])
    successes = episodes.successes()
    kwargs = json.dumps(episodes.env_kwargs) if episodes.env_kwargs else ""
    facts: Facts = {
        "dataset": f"{len(episodes):,} steps in {len(starts):,} episodes",
        "env": f"{episodes.env or 'not named'} {kwargs}".strip(),
        "observations": _observations(episodes.layout),
        "actions": episodes.action_space,
        "length": _spread(episodes.ends - starts),
        "terminated": f"{episodes.terminations.sum():,} episodes",
        "return": "unknown, since it holds no rewards",
    }
    if episodes.rewards is not None:
        facts["return"] = _spread(np.add.reduceat(episodes.rewards, starts))
    if successes is not None:
        facts["success rate"] = f"{successes.mean():.4g}"
    if episodes.task_ids is not None:
        facts["tasks"] = len(np.unique(episodes.task_ids))
    return facts


def _policy(path: Path, *, allow_import: bool) -> Facts:
    from mpirl.policy.actors import summarize_actor
    from mpirl.policy.loading import StoredPolicy
    from mpirl.policy.structure import MissingCodeError

    stored = StoredPolicy(path)
    if allow_import:
        allow_local_imports()
    try:
        actor = stored.load(allow_import=allow_import).actor
    except MissingCodeError as error:
        facts = {"policy": summarize_actor(stored.network), "needs": error.needs}
    else:
        weights = sum(part.numel() for part in actor.parameters())
        facts = {"policy": f"{summarize_actor(stored.network)}, {weights:,} weights"}
    policy_state = stored.content.get("recall")
    return facts | {
        "observations": _observations(stored.layout),
        "actions": stored.actions,
        "inputs": json.dumps(stored.content["inputs"]),
        "remembers": policy_state["kind"] if policy_state else "nothing",
    }


def _run(folder: Path) -> Facts:
    from mpirl.config.files import read_config
    from mpirl.training.checkpoints import read_newest_checkpoint

    params = read_config(folder)
    if "format_version" not in params:
        raise UsageError(f"{folder} is no mpirl run")
    facts = {"run": "{alg} on {env}, preset {preset}, seed {seed}".format_map(params)}
    facts["workers"] = params["workers"]
    facts["budget"] = f"{params['totals']['total_timesteps']:,}"
    checkpoint = read_newest_checkpoint(folder)
    facts["checkpoint"] = checkpoint.path.name if checkpoint else "none yet"
    row = checkpoint.learner["loop"]["row"] if checkpoint else {}
    shown = [key for key in sorted(row) if key.startswith(("epoch", "stage", "total/", "test/"))]
    facts |= {f"{key} ": f"{row[key]:,.7g}" for key in shown}
    return facts | {"files": ", ".join(sorted(path.name for path in folder.glob("*.pt")))}
