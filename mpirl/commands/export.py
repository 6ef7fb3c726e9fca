"""Write a policy as a file that runs without mpirl."""

from mpirl.commands.parser import Parser, user_path
from mpirl.commands.trained import ABOUT_RUN, add_run_argument

_DESCRIPTION = f"""\
{__doc__}

  mpirl export runs/a                           ONNX, in runs/a/policy.onnx
  mpirl export runs/a --output=policy.pt2       for torch.export.load

{ABOUT_RUN}
The file takes a batch of raw observations, with one input for each array of a Dict or Tuple, and
gives actions in the environment's units. It is written only if it acts as the policy does."""


def main(arguments: list[str]) -> int:
    parser = Parser("export", _DESCRIPTION)
    add_run_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        help="an .onnx or a .pt2; by default RUN/policy.onnx, or beside a policy file",
    )
    asked = parser.parse_args(arguments)
    from mpirl.exporting.formats import export
    from mpirl.exporting.graph import input_name, output_name
    from mpirl.nets.policy import load_policy

    policy, run = load_policy(asked.run), asked.run
    beside = run / "policy.onnx" if run.is_dir() else run.with_name(f"{run.stem}.onnx")
    output = asked.output or beside
    difference = export(policy, output)
    print(f"wrote {output}; its actions are within {difference:.1e} of the policy's")
    leaves, action = policy.normalizer.layout.leaves, policy.actions
    for role, name, dtype, shape in (
        *(("input", input_name(leaf), leaf.dtype, leaf.shape) for leaf in leaves),
        ("output", output_name(leaves), action.dtype, action.shape),
    ):
        print(f"  {role:7}{name}: {dtype} [{', '.join(['batch', *map(str, shape)])}]")
    return 0
