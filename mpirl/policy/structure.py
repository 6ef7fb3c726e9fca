"""Describes any torch module as plain data, and builds it again without running its constructor.

The description names each submodule's class, and holds its plain attributes and the shapes of its
tensors. It holds no code. The values of weights and buffers are left to the `state_dict`.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.errors import UsageError, one_line
from mpirl.memory import reserve
from mpirl.nets.factories import CustomNetwork, Ensemble, NetworkFactory
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import NORMALIZED_MLPS
from mpirl.settings.networks import importable_name

# A node for each submodule, by its path as in `named_modules`. Parents come before their children.
Structure = dict[str, dict[str, Any]]
# Importing these runs no code but mpirl's and torch's, and does nothing but define classes.
_TRUSTED_PACKAGES = ("torch.nn.", "mpirl.nets.", "mpirl.algorithms.")
_BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that every module has
_CONTAINERS: dict[str, Callable[..., Any]] = {"list": list, "tuple": tuple, "set": set}


class MissingCodeError(UsageError):
    """A policy file names code that this process may not import, or cannot."""

    def __init__(self, message: str, needs: str = "") -> None:
        super().__init__(message)
        self.needs = needs  # what it would take to load the file, in a few words


def _lacking_consent(name: str) -> MissingCodeError:
    return MissingCodeError(
        f"its actor needs {name}, and importing that runs code. If you trust it, "
        "pass --allow_import, or allow_import=True to load_policy",
        needs=f"--allow_import, for {name}",
    )


class _NotPlainError(TypeError):
    """The error for an attribute of a torch module that a policy file cannot store as data."""


def class_name(module: nn.Module) -> str:
    """Return the name of a torch module's class, as module:Class."""
    return f"{type(module).__module__}:{type(module).__qualname__}"


def describe_structure(root: nn.Module) -> Structure:
    """Describe a torch module and all its submodules as plain data, for a policy file.

    An attribute that is no plain data, such as a lambda or the run's settings, is listed as
    "left_out". That is harmless unless `forward` reads it, which a run checks as it starts.
    """
    paths = {id(part): path for path, part in root.named_modules()}
    paths |= {id(part): path for path, part in (*root.named_parameters(), *root.named_buffers())}
    structure: Structure = {}

    def add(path: str, module: nn.Module) -> None:
        if type(module) is MLP:
            structure[path] = {"mlp": list(module.sizes), "members": len(module.flat)}
        elif isinstance(module, CustomNetwork) and module.source is not None:
            members = module.members if isinstance(module, Ensemble) else module.flat
            shape = {"sizes": [module.sizes[0], module.sizes[-1]], "members": len(members)}
            structure[path] = module.source | shape
        else:
            structure[path] = _describe_one(module, paths)
            for name, child in module._modules.items():  # `children` skips a repeated one
                if child is not None:
                    add(f"{path}.{name}" if path else name, child)

    add("", root)
    return structure


def build_structure(structure: Structure, *, allow_import: bool) -> nn.Module:
    """Rebuild a torch module from its description in a policy file, without its weights."""
    modules: dict[str, nn.Module] = {}
    for path, node in structure.items():
        modules[path] = _build_one(node, allow_import)
        if path:
            parent, _, name = path.rpartition(".")
            modules[parent]._modules[name] = modules[path]
    root = modules[""]
    for path, node in structure.items():  # only now, since an attribute may refer to any module
        for name, value in node.get("attributes", {}).items():
            if name not in _BOOKKEEPING:
                vars(modules[path])[name] = _decode(value, root, allow_import)
    return root


def find_factory(source: dict[str, Any], *, allow_import: bool) -> NetworkFactory:
    """Return the network factory that a policy file names. A user's needs `allow_import`."""
    if source["factory"] not in NORMALIZED_MLPS and not allow_import:
        raise _lacking_consent(source["factory"])
    return NetworkFactory.named(source["factory"], source["kwargs"])


def _describe_one(module: nn.Module, paths: dict[int, str]) -> dict[str, Any]:
    node: dict[str, Any] = {"class": class_name(module), "attributes": {}, "left_out": []}
    attributes = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    attributes |= {name: None for name, child in module._modules.items() if child is None}
    for group, tensors in (("parameters", module._parameters), ("buffers", module._buffers)):
        node[group] = {}
        for name, tensor in tensors.items():
            if tensor is None:
                attributes[name] = None
                continue
            node[group][name] = {"shape": list(tensor.shape), "dtype": _dtype_name(tensor.dtype)}
            if name in module._non_persistent_buffers_set:  # which no `state_dict` holds
                node[group][name] = _encode_tensor(tensor)
    for name, value in attributes.items():
        try:
            node["attributes"][name] = _encode(value, paths)
        except (TypeError, RecursionError):
            node["left_out"].append(name)
    return node


def _build_one(node: dict[str, Any], allow_import: bool) -> nn.Module:
    if "mlp" in node:
        return MLP(node["mlp"], node["members"])
    if "factory" in node:
        inputs, outputs = node["sizes"]
        return find_factory(node, allow_import=allow_import).build(inputs, outputs, node["members"])
    module = object.__new__(_find_class(node["class"], allow_import))
    nn.Module.__init__(module)
    for name, stored in node["parameters"].items():
        module._parameters[name] = nn.Parameter(_decode_tensor(stored), requires_grad=False)
    for name, stored in node["buffers"].items():
        module._buffers[name] = _decode_tensor(stored)
        if "values" in stored:
            module._non_persistent_buffers_set.add(name)
    return module


def _encode(value: Any, paths: dict[int, str]) -> Any:
    """Convert an attribute of a torch module to plain data, for a policy file.

    A number, a text or None stays as it is, and anything else becomes {its type: its content}.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in paths:
        return {"part": paths[id(value)]}
    if isinstance(value, Tensor):
        return {"tensor": _encode_tensor(value)}
    if isinstance(value, np.ndarray):
        return {"array": _encode_tensor(torch.from_numpy(value.copy()))}
    if isinstance(value, np.generic):
        return _encode(value.item(), paths)
    if isinstance(value, torch.dtype):
        return {"dtype": _dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": "cpu"}  # where policies are loaded
    if isinstance(value, slice):
        return {"slice": [_encode(part, paths) for part in (value.start, value.stop, value.step)]}
    if isinstance(value, dict):
        return {"dict": [_encode(pair, paths) for pair in value.items()]}
    if type(value) in _CONTAINERS.values() or isinstance(value, torch.Size):
        kind = "tuple" if isinstance(value, tuple) else type(value).__name__
        return {kind: [_encode(part, paths) for part in value]}
    if callable(value):
        names = (name for name, function in _torch_functions().items() if function is value)
        if name := next(names, None) or importable_name(value):
            return {"function": name}
    raise _NotPlainError


def _decode(stored: Any, root: nn.Module, allow_import: bool) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    match kind:
        case "part":
            return _part_at(root, content)
        case "tensor":
            return _decode_tensor(content)
        case "array":
            return _decode_tensor(content).numpy()
        case "dtype":
            return _dtype_named(content)
        case "device":
            return torch.device("cpu")
        case "function":
            return _find_function(content, allow_import)
    parts = [_decode(part, root, allow_import) for part in content]
    if kind == "slice":
        return slice(*parts)
    return dict(parts) if kind == "dict" else _CONTAINERS[kind](parts)


def _part_at(root: nn.Module, path: str) -> nn.Module | Tensor:
    """Return the submodule, parameter or buffer of `root` that has this path."""
    return dict([*root.named_modules(), *root.named_parameters(), *root.named_buffers()])[path]


def _encode_tensor(tensor: Tensor) -> dict[str, Any]:
    """Serialize a tensor as its shape, dtype and bytes, which can be compared by `==`."""
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    values = flat.view(torch.uint8).numpy().tobytes()
    return {
        "shape": list(tensor.shape),
        "dtype": _dtype_name(tensor.dtype),
        "values": values or None,
    }


def _decode_tensor(stored: dict[str, Any]) -> Tensor:
    shape, dtype = stored["shape"], _dtype_named(stored["dtype"])
    if stored.get("values"):
        return torch.frombuffer(bytearray(stored["values"]), dtype=dtype).view(shape)
    reserve(math.prod(shape) * dtype.itemsize, f"a tensor of shape {shape}")
    return torch.zeros(shape, dtype=dtype)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} is no dtype")
    return dtype


@cache
def _torch_functions() -> dict[str, Callable[..., Any]]:
    """Return torch's tensor functions, which a policy file may name without `allow_import`."""
    functions = {
        f"torch:{name}": function
        for name, function in vars(torch).items()
        if not name.startswith("_") and hasattr(Tensor, name) and inspect.isbuiltin(function)
    }
    for name, function in vars(nn.functional).items():
        home = getattr(function, "__module__", None)
        if not name.startswith("_") and home in ("torch.nn.functional", "torch._C._nn", "torch"):
            functions[f"torch.nn.functional:{name}"] = function
    return {
        name: function for name, function in functions.items() if not isinstance(function, type)
    }


def _find_function(name: str, allow_import: bool) -> Any:
    if name in _torch_functions():
        return _torch_functions()[name]
    if not allow_import:
        raise _lacking_consent(name)
    try:
        return resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot load {name}: {one_line(error)}") from error


def _find_class(name: str, allow_import: bool) -> type[nn.Module]:
    """Return the subclass of nn.Module with this name. Importing a user's module needs consent."""
    if found := _imported_class(name):
        return found
    home, _, qualname = name.partition(":")
    if is_local(name):
        raise MissingCodeError(
            f"its actor's class {qualname} was defined in the training script or in a function: "
            "load it in a program that has defined that class",
            needs=f"a program that defines the class {qualname}",
        )
    if not (allow_import or home.startswith(_TRUSTED_PACKAGES)):
        raise _lacking_consent(name)
    try:
        import_module(home)
    except Exception as error:
        raise UsageError(f"cannot load {name}: {one_line(error)}") from error
    if found := _imported_class(name):
        return found
    raise UsageError(f"cannot load {name}: {home} has no such subclass of torch.nn.Module")


def is_local(name: str) -> bool:
    """Tell whether a class, named as module:Class, is one that no other program can import."""
    return name.startswith("__main__:") or "<locals>" in name


def _imported_class(name: str) -> type[nn.Module] | None:
    """Return the subclass of nn.Module with this name, if this process has it. Import nothing."""
    home, _, qualname = name.partition(":")
    with suppress(KeyError, TypeError):
        found = vars(sys.modules[home])[qualname]
        if issubclass(found, nn.Module):
            return found
    # A nested class is no attribute of its module, nor is one that `launch` sent to the ranks.
    namesakes = [
        each
        for each in _subclasses(nn.Module)
        if (each.__module__, each.__qualname__) == (home, qualname)
    ]
    return namesakes[-1] if namesakes else None


def _subclasses(base: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
