"""Write a built-in algorithm to a file of your own, to edit and run."""

import ast
import keyword
import shlex
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

from mpirl.algorithms import ALGORITHMS, BASELINES_NAMES
from mpirl.commands.local_imports import allow_local_imports
from mpirl.commands.parser import Parser, user_path
from mpirl.errors import UsageError
from mpirl.files import never, require_writable, writing

# The algorithms that can be copied, each with the algorithms whose source its copy holds, in order.
COPIES = {
    "sac": ("sac",),
    "xqc": ("xqc",),
    "td3": ("td3",),
    "ddpg": ("ddpg",),
    "her": ("ddpg", "her"),
    "dqn": ("dqn",),
    "ppo": ("ppo",),
}
_DESCRIPTION = f"""\
{__doc__}

  mpirl copy sac my_sac.py
  mpirl train --alg=my_sac:SAC --env=Pendulum-v1

The file holds the algorithm's settings, losses and update. Until you edit it, it trains exactly as
the original does. It gets the original's presets, except for the defaults that you set in it."""


def main(arguments: list[str]) -> int:
    """Run `mpirl copy` with these command-line arguments, and return the exit status."""
    parser = Parser("copy", _DESCRIPTION)
    parser.add_argument("alg", metavar="ALG", help=f"the algorithm to copy: {', '.join(COPIES)}")
    parser.add_argument(
        "file",
        type=user_path,
        metavar="FILE",
        help="the Python file to copy the algorithm's source into, such as my_sac.py; "
        "it must not exist yet",
    )
    args = parser.parse_args(arguments)
    alg = BASELINES_NAMES.get(args.alg, args.alg)
    if alg not in COPIES:
        raise UsageError(f"cannot copy {alg}; the algorithms to copy are {', '.join(COPIES)}")
    require_writable(args.file, never)
    _require_importable(args.file, example=f"my_{alg}.py")
    with writing(args.file, never) as file:
        file.write(source_of_copy(alg).encode())
    print(_how_to_run(args.file, alg))
    return 0


def source_of_copy(alg: str) -> str:
    """Return the source code that `mpirl copy` writes for the algorithm `alg`.

    It is the algorithm's own source, after that of any algorithm that it builds on.
    """
    parts = [_source_with_origin(name) for name in COPIES[alg]]
    if len(parts) == 1:
        return parts[0]
    modules = {_module_of(name) for name in COPIES[alg]}
    imports: list[str] = []
    bodies = []
    for source in parts:
        lines = source.splitlines()
        docstring, *statements = ast.parse(source).body
        import_nodes = [s for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
        end_of_imports = import_nodes[-1].end_lineno
        if not imports:  # the first part's block, with its blank lines
            imports = lines[import_nodes[0].lineno - 1 : end_of_imports]
        for node in import_nodes:
            statement = str(ast.get_source_segment(source, node))
            is_of_a_part = isinstance(node, ast.ImportFrom) and node.module in modules
            if not is_of_a_part and not set(statement.splitlines()) <= set(imports):
                imports += statement.splitlines()
        if source is not parts[-1]:  # its docstring cites its paper, and lives on as a comment
            about = str(ast.get_docstring(ast.parse(source)))
            bodies.append(
                "\n" + textwrap.fill(about, 100, initial_indent="# ", subsequent_indent="# ")
            )
        bodies.append("\n".join(lines[end_of_imports:]))
    # The last part is the algorithm that was asked for, so its docstring heads the file.
    return "\n".join([*lines[: docstring.end_lineno], "", *imports, *bodies, ""])


def _module_of(alg: str) -> str:
    return ALGORITHMS[alg].partition(":")[0]


def _class_of(alg: str) -> str:
    return ALGORITHMS[alg].partition(":")[2]


def _source_with_origin(alg: str) -> str:
    """Return the source of an algorithm's module, with a `based_on` line in its settings class."""
    spec = find_spec(_module_of(alg))  # without importing it, which would load torch
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text(encoding="utf-8")
    (settings_class,) = (
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name == _class_of(alg)
    )
    lines = source.splitlines(keepends=True)
    after_docstring = settings_class.body[0].end_lineno
    origin = f'\n    based_on = "{alg}"  # use its presets, except for defaults that you set here\n'
    return "".join([*lines[:after_docstring], origin, *lines[after_docstring:]])


def _require_importable(path: Path, example: str) -> None:
    """Refuse a file that Python could not import, or that would collide with another module."""
    module = path.stem
    is_valid = module.isidentifier() and not keyword.iskeyword(module)
    if path.suffix != ".py" or not is_valid or module.startswith("__"):
        raise UsageError(
            f"Python cannot import a file named {path.name}: choose a name of letters, digits and "
            f"underscores that is no keyword, starts with a letter and ends in .py, as {example}"
        )
    allow_local_imports()
    other = _other_module(module, path.parent)
    if other:
        raise UsageError(
            f"{path.name} would clash with the module {module} ({other}), since Python can import "
            "only one of them: choose another name"
        )


def _other_module(name: str, folder: Path) -> str | None:
    """Say where a module of this name is found, in `folder` or on the import path, if anywhere."""
    if name in sys.stdlib_module_names:
        return "Python's standard library"
    if (folder / name / "__init__.py").exists():
        return str(folder / name)
    spec = find_spec(name)
    if spec is None:
        return None
    # A plain folder counts as a namespace package. One of the user's, as of runs, does no harm.
    harmless = (folder, Path.cwd())
    installed = (p for p in spec.submodule_search_locations or () if Path(p).parent not in harmless)
    return spec.origin or next(installed, None)


def _how_to_run(path: Path, alg: str) -> str:
    command = f"mpirl train --alg={path.stem}:{_class_of(alg)}"
    with_path = f"PYTHONPATH={shlex.quote(str(path.parent))} {command}"
    if path.parent.samefile(Path.cwd()):
        return (
            f"wrote {path}. Run it from this directory with\n  {command}\n"
            f"or from any other with\n  {with_path}"
        )
    return (
        f"wrote {path}. Run it with\n  {with_path}\n"
        f"or without PYTHONPATH from the directory {path.parent}"
    )
