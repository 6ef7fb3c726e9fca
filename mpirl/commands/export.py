"""Write a policy as a file that runs without mpirl."""

from mpirl.commands.parser import Parser, user_path
from mpirl.commands.policy_flags import (
    ABOUT_RUN,
    add_consent_flag,
    add_run_argument,
    load_named_policy,
)
from mpirl.files import always, if_made_by_mpirl

_DESCRIPTION = f"""\
{__doc__}

  mpirl export runs/a                           ONNX, in runs/a/policy.onnx
  mpirl export runs/a --output=policy.pt2       for torch.export.load

{ABOUT_RUN}
The file takes a batch of raw observations, with one input for each array of a Dict or Tuple, and
gives actions in the environment's units. It is written only if it acts as the policy does.
A policy that remembers also takes a memory, which a second file, policy.encoder.onnx, moves on."""


def main(arguments: list[str]) -> int:
    """Run `mpirl export` with these command-line arguments, and return the exit status."""
    parser = Parser("export", _DESCRIPTION)
    add_run_argument(parser)
    add_consent_flag(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        help="the file to export the policy to, ending in .onnx or .pt2; by default policy.onnx "
        "in the run folder, or an .onnx beside the policy file",
    )
    asked = parser.parse_args(arguments)
    import numpy as np

    from mpirl.exporting.formats import export

    policy = load_named_policy(asked)
    run = asked.run
    beside = run / "policy.onnx" if run.is_dir() else run.with_name(f"{run.stem}.onnx")
    may_replace = always if asked.output else if_made_by_mpirl
    for path, part, difference in export(policy, asked.output or beside, may_replace):
        print(f"wrote {path}; its {part.output_noun} are within {difference:.1e} of the policy's")
        arrays = part.example_inputs(1, np.random.default_rng(0))
        ports = [*(f"input  {name}" for name in part.inputs), f"output {part.output}"]
        for port, array in zip(ports, [*arrays, part.expected(arrays)], strict=True):
            print(f"  {port}: {array.dtype} [{', '.join(['batch', *map(str, array.shape[1:])])}]")
    return 0
