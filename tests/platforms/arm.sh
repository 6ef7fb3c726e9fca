#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit ARM, and holds them to the torch forms under qemu-user.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/../cluster/prelude.sh"
need aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
need qemu-aarch64 qemu-user
need apt-get apt

# Debian's Python for ARM is unpacked into the scratch folder, so nothing is installed.
system=$scratch/system
mkdir -p "$scratch"/apt/{lists,archives}/partial "$system"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State="$scratch/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$scratch/apt"
    -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3-minimal libpython3-dev
for package in "$scratch"/apt/archives/*.deb; do dpkg --extract "$package" "$system"; done

headers=("$system"/usr/include/python3.*)
aarch64-linux-gnu-gcc -O3 -fno-math-errno -ffp-contract=fast -Wall -Wextra -Werror -shared -fPIC \
    -I"${headers[0]}" -idirafter "$system/usr/include" "$root"/mpirl/accel/csrc/*.c -lm \
    -o "$scratch/_native.so"

cd "$root"
pythons=("$system"/usr/bin/python3.*)
MPIRL_TEST_ARM_PYTHON="qemu-aarch64 -L $system ${pythons[0]}" MPIRL_TEST_ARM_KERNELS=$scratch \
    timeout 900 python -m pytest tests/accel/test_kernels.py tests/accel/test_layer_norm.py -k neon
echo "PASSED arm.sh"
