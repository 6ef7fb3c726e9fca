#!/usr/bin/env bash
# On a real Slurm of one node, jobs of `mpirl submit` reach their time limit, requeue themselves and
# end with the bits of an unbroken run: with srun and mpirun, on MPICH and Open MPI. One does so
# three times, with a simulator that is a child program and a controller that fails every other call.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/one_node.sh"
need mpirun.openmpi openmpi-bin
compgen -G "/usr/lib/*/pmix2/lib/libpmix.so" >/dev/null || skip "srun needs Debian's libpmix-dev"
export OMPI_MCA_oob_tcp_if_include=lo # or Open MPI finds no network

state() { inside squeue --noheader --states=all --jobs="${jobs[$1]}" --format=%T; }
has_ended() { [[ $(state "$1") =~ COMPLETED|FAILED|CANCELLED|TIMEOUT ]]; }
has_logged() { [[ -s $runs/$1/progress.csv ]]; }
has_stopped() { [[ $(state "$1") == PENDING ]] || has_ended "$1"; }
is_training() { has_logged "$1" || { [[ -s $runs/$1/slurm.log ]] && has_stopped "$1"; }; }

submit() { # NAME PYTHON [FLAG...]
    local answer
    answer=$(inside "$2" -m mpirl submit -np 2 --time=20 --log_path="$runs/$1" "${flags[@]}" "${@:3}")
    [[ $answer =~ job\ ([0-9]+) ]] || fail "submit said: $answer"
    jobs[$1]=${BASH_REMATCH[1]}
}

# With 60 to 120 s left, Slurm sends its warning at its next check, within 30 s.
bring_limit_near() {
    local elapsed
    elapsed=$(inside squeue --noheader --jobs="${jobs[$1]}" --format=%M)
    inside scontrol update JobId="${jobs[$1]}" TimeLimit=$((${elapsed%:*} + 2))
}

restart() {
    await "$1 to stop" has_stopped "$1"
    [[ $(state "$1") == PENDING ]] || fail "$1 was not requeued" "$runs/$1/slurm.log"
    sleep 2 # a job that restarts in the second of its requeue fails, its credential revoked
    inside scontrol update JobId="${jobs[$1]}" TimeLimit=20 StartTime=now # not in 2 minutes
}

count() { grep -c "$2" "$runs/$1/slurm.log" || true; } # NAME PATTERN
has_begun_launch() { (($(count "$1" "ranks 2, ") >= $2)); }

mkdir "$scratch/busy"
for program in squeue scontrol; do
    cat >"$scratch/busy/$program" <<BUSY
#!/bin/bash
rmdir "$scratch/busy/failed" 2>/dev/null && exec $(command -v $program) "\$@"
mkdir "$scratch/busy/failed"
echo "$program: error: Socket timed out on send/recv operation" >&2
exit 1
BUSY
    chmod +x "$scratch/busy/$program"
done

cd "$root/tests/cluster"
flags=(--alg=td3 --env=slow_pendulum:make --hidden=32 --batch_size=16 --num_timesteps=400
    --start_steps=2 --cycle_steps=2 --epoch_steps=100 --n_test_rollouts=1)
requeued=(mpich-srun 'mpich\mpirun' open_mpi-srun open_mpi-mpirun)
declare -A jobs

start_slurm
make_open_mpi_python
HARDSHIP=1 PATH=$scratch/busy:$PATH SQUEUE_PARTITION=other SBATCH_SIGNAL=KILL@120 \
    submit hardship python --launcher=srun
for launch in 1 2 3; do
    await "launch $launch of hardship" has_begun_launch hardship "$launch"
    bring_limit_near hardship
    restart hardship
done &
three_limits=$!
submit mpich-srun python --launcher=srun
SLURM_MPI_TYPE=pmix submit 'mpich\mpirun' python # as on a site whose default that is
submit open_mpi-srun "$scratch/open_mpi/bin/python" --launcher=srun
submit open_mpi-mpirun "$scratch/open_mpi/bin/python"
submit cancelled python
submit killed python --launcher=srun

for name in "${requeued[@]}"; do
    await "$name to train" is_training "$name"
    has_logged "$name" || fail "$name did not start" "$runs/$name/slurm.log"
    bring_limit_near "$name"
done
await "the job to cancel" has_logged cancelled
inside scancel "${jobs[cancelled]}"
await "the job to kill" has_logged killed
inside scancel --signal=KILL "${jobs[killed]}.0" # its ranks, and not its script
inside mpirun -np 2 python -m mpirl.run "${flags[@]}" --log_path="$scratch/unbroken" >/dev/null

for name in killed "${requeued[@]}"; do restart "$name"; done
for name in "${requeued[@]}"; do
    log=$runs/$name/slurm.log
    await "$name to end" has_ended "$name"
    [[ $(state "$name") == COMPLETED ]] || fail "$name is $(state "$name")" "$log"
    grep -q "ranks 2, .* MPI: $([[ $name == mpich* ]] && echo MPICH || echo Open MPI)" "$log" ||
        fail "$name ran on other ranks or another MPI" "$log"
    grep -q "requeueing after exit status 75" "$log" || fail "$name did not save" "$log"
    ! grep -q "DUE TO TIME LIMIT" "$log" || fail "$name missed the warning" "$log"
    resumed=$(grep -o 'step [1-9][0-9]*' <(grep "resumed from" "$log")) ||
        fail "$name did not resume in mid-run" "$log"
    echo "$name: warned, requeued, resumed at $resumed, completed"
done
await "the killed job to end" has_ended killed
[[ $(state killed) == COMPLETED ]] || fail "the killed job is $(state killed)" "$runs/killed/slurm.log"
wait "$three_limits"
await "hardship to end" has_ended hardship
[[ $(state hardship) == COMPLETED && $(count hardship "requeueing after exit status 75") == 3 ]] ||
    fail "hardship did not save at three limits and complete" "$runs/hardship/slurm.log"
echo "hardship: three limits and $(count hardship "timed out") failed calls, completed"
python compare_runs.py "$scratch/unbroken" "$runs"/{killed,hardship} "${requeued[@]/#/$runs/}"

await "the cancelled job to stop" has_stopped cancelled
[[ $(state cancelled) == CANCELLED ]] || fail "scancel did not hold" "$runs/cancelled/slurm.log"
grep "not requeued" "$runs/cancelled/slurm.log" || fail "no reason given" "$runs/cancelled/slurm.log"
echo "PASSED slurm.sh: the requeued jobs have the unbroken run's bits"
