"""Builds the kernels. The package is described in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI, and setuptools refuses to build a wheel that claims one.
has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernels = Extension(
    "mpirl.accel._native",
    sources=sorted(glob("mpirl/accel/csrc/*.c")),
    depends=sorted(glob("mpirl/accel/csrc/*.h")),
    extra_compile_args=["-O3", "-g0", "-fno-math-errno", "-ffp-contract=fast"],
    libraries=["m"],
    py_limited_api=has_stable_abi,
    optional=True,  # without a compiler, or beyond x86-64 and ARM, torch does the work
)
wheel = {"py_limited_api": "cp311"} if has_stable_abi else {}
setup(ext_modules=[kernels], options={"bdist_wheel": wheel})
