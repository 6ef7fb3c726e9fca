#!/usr/bin/env bash
# The MPI tests, the doctor and a short training on Debian's Open MPI. .venv stays as it is.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/prelude.sh"
need mpirun.openmpi openmpi-bin
make_open_mpi_python
mpich=$root/.venv/bin open_mpi=$scratch/open_mpi/bin log=$scratch/output.log
export PATH="$open_mpi:$PATH" OMPI_MCA_rmaps_base_oversubscribe=1
cd "$root"

timeout 300 mpirun -np 2 python -m mpirl.run --alg=td3 --env=Pendulum-v1 --hidden=32 \
    --num_timesteps=300 --start_steps=100 --n_test_rollouts=1 --log_path="$scratch/run" \
    >"$log" 2>&1 || fail "training failed" "$log"
grep "ranks 2, .* MPI: Open MPI" "$log" || fail "training did not use Open MPI" "$log"

diagnose() { # LAUNCHER'S_FOLDER PYTHON'S_FOLDER EXPECTED_LINE
    timeout 300 "$1/mpirun" -np 2 "$2/python" -m mpirl doctor >"$log" 2>&1 || true
    grep "$3" "$log" || fail "the doctor did not say: $3" "$log"
}
diagnose "$open_mpi" "$open_mpi" "^ok .* launcher matches"
diagnose "$open_mpi" "$mpich" "^FAIL .* cannot run MPICH"
diagnose "$mpich" "$open_mpi" "^FAIL .* cannot run Open MPI"

timeout 1200 python -m pytest tests/mpi tests/test_testing.py
echo "PASSED open_mpi.sh"
