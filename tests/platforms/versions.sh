#!/usr/bin/env bash
# usage: tests/platforms/versions.sh lowest|newest
# Runs a short set of tests with the lowest declared version of Python and of every dependency, or
# with the newest. The environment stays in .versions_cache/, and the downloads in uv's cache.
# PyPI's torch takes 5 GB of them; UV_TORCH_BACKEND=cpu takes PyTorch's CPU build instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/../cluster/prelude.sh"
newest_python=3.14 # MuJoCo has no wheel for a later one in the range that mpirl allows
extras=mpich,gym,mlflow,onnx,optuna,pandas,tensorboard,video,wandb
uv=$root/.venv/bin/uv
kept=$root/.versions_cache/${1-}
export UV_SYSTEM_CERTS=1 VIRTUAL_ENV=$kept/venv

# A copy, so that the kernels are built anew and the tree's own stay as they are.
mkdir "$scratch/tree"
git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from=- --ignore-failed-read --create | tar -C "$scratch/tree" -x
cd "$scratch/tree"

touch pins.txt
case ${1-} in
lowest)
    python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
    # Each floor becomes a pin, so one that cannot be installed with the others is an error.
    sed -n '/^dependencies/,/^dev = /p' pyproject.toml | grep -oE '"[][a-z0-9-]+>=[0-9.]+' |
        sed -E 's/"//; s/\[.*\]//; s/>=/==/' >pins.txt
    ;;
newest)
    python=$newest_python
    if command -v micromamba >/dev/null; then # otherwise uv finds or fetches that Python
        micromamba create --quiet --yes --prefix "$kept/python" -c conda-forge "python=$python"
        python=$kept/python/bin/python
    fi
    ;;
*) fail "give lowest or newest" ;;
esac
"$uv" venv --quiet --clear --python "$python" "$VIRTUAL_ENV"
"$uv" pip install --quiet --constraint pins.txt --editable ".[$extras]" \
    gym hypothesis pettingzoo pytest stable-baselines3
export PATH=$VIRTUAL_ENV/bin:$PATH
unset PYTHONDONTWRITEBYTECODE
python --version
"$uv" pip freeze --quiet | grep -E '^(torch|numpy|gymnasium|mujoco|mpich|pydantic)=='
python -c 'import mpirl.accel._native' || fail "the kernels were not built"

# One or two for each dependency, and for each private part of torch.
tests=(
    tests/accel/test_capture.py tests/accel/test_layer_norm.py tests/config/test_settings.py
    tests/commands/test_{export,play,plot}.py tests/envs/test_{fast_robots,making,objects}.py
    tests/logger/test_formats.py tests/mpi/test_primitives.py tests/nets/test_recurrent.py
    tests/results/test_estimates.py tests/training/test_{stored_runs,trackers}.py
    tests/commands/test_sweep_scores.py
)
# Taxi-v4 came with gymnasium 1.3.
timeout 900 python -m pytest -q --disable-warnings -k "not taxi" "${tests[@]}"

# Minari comes last, since it needs a newer numpy than mpirl does.
sed -i /^numpy/d pins.txt
"$uv" pip install --quiet --constraint pins.txt "minari[hdf5]"
timeout 300 python -m pytest -q tests/datasets/test_files.py
echo "PASSED versions.sh $1"
