# shellcheck shell=bash
# Sourced by the scripts beside it: a scratch folder and network namespaces, which go at exit.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
export PATH="$root/.venv/bin:$PATH:/usr/sbin" OMP_NUM_THREADS=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
scratch=$(mktemp -d)
namespaces=()

clean_up() {
    trap '' TERM INT HUP # `timeout` signals twice
    for namespace in "${namespaces[@]}"; do
        ip netns pids "$namespace" | xargs --no-run-if-empty kill -KILL 2>/dev/null || true
        ip netns delete "$namespace"
    done
    rm -rf "$scratch"
}
trap clean_up EXIT
trap 'exit 1' TERM INT HUP

skip() {
    echo "SKIPPED ${0##*/}: $1"
    exit 0
}

fail() { # REASON [LOG...]
    (($# == 1)) || tail -n 40 "${@:2}" >&2 || true
    echo "FAILED ${0##*/}: $1" >&2
    exit 1
}

need() { # PROGRAM PACKAGE
    command -v "$1" >/dev/null || skip "found no $1 (Debian: $2)"
}

add_namespace() {
    ((EUID == 0)) || skip "network namespaces need root"
    need ip iproute2
    ip netns add "$1" || skip "this machine allows no network namespaces"
    namespaces+=("$1")
    ip -n "$1" link set lo up
}

# $scratch/open_mpi/bin/python has the packages of .venv, but not the library and launcher of its
# mpich wheel. So it finds the system's, as after `MPIRL_MPI=site bin/setup`.
make_open_mpi_python() {
    local packages='import site; print(site.getsitepackages()[0])'
    python -m venv --without-pip "$scratch/open_mpi"
    ln -s "$(command -v mpirun.openmpi)" "$scratch/open_mpi/bin/mpiexec"
    ln -s "$(command -v mpirun.openmpi)" "$scratch/open_mpi/bin/mpirun"
    echo "import site; site.addsitedir('$(python -c "$packages")')" \
        >"$("$scratch/open_mpi/bin/python" -c "$packages")/venv.pth"
}
