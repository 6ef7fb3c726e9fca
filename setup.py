"""Builds the kernels. The package is described in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "mpirl.accel._native",
    sources=sorted(glob("mpirl/accel/csrc/*.c")),
    depends=sorted(glob("mpirl/accel/csrc/*.h")),
    extra_compile_args=["-O3", "-g0", "-fno-math-errno", "-ffp-contract=fast"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a compiler, or on another kind of CPU, torch does the work
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
