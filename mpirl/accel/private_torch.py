"""The private parts of torch that graph capture needs, which any release of torch may remove."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_NEEDED_FOR_CAPTURE = (
    _DISPATCH_MODE,
    "torch:_ops.OpOverload",
    "torch:ops.aten.add.Tensor._op",
    "torch:ops.aten.add.Tensor._schema.is_mutable",
    "torch:_C._VariableFunctions",
    "torch:Tensor._base",
)


def private_part(name: str) -> Any:
    """Return the part of torch that has this name, `module:attribute`, or None if there is none."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


@cache
def missing_for_capture() -> str | None:
    """Return the name of a part that graph capture needs and that this torch lacks, if any."""
    missing = (name for name in _NEEDED_FOR_CAPTURE if private_part(name) is None)
    return next((name.replace(":", ".") for name in missing), None)


DispatchMode: Any = private_part(_DISPATCH_MODE) or object
