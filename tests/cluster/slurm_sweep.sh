#!/usr/bin/env bash
# On a real Slurm of one node, a sweep of 2 settings and 2 seeds is cancelled in mid-run, resumed and
# compared. Before that, one of its tasks is warned, and requeues itself alone.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/one_node.sh"

sweep() { inside python -m mpirl sweep --log_path="$runs" --slurm --time=20 "$@"; }
queue() { inside squeue --noheader --array "$@"; }
has_logged() { [[ -s $1/progress.csv ]]; }
is_pending() { [[ $(queue --jobs="$1" --format=%T) == PENDING ]]; }
queue_is_empty() { [[ -z $(queue) ]]; }

cd "$root/tests/cluster"
flags=(--alg=td3 --env=slow_pendulum:make --batch_size=16 --num_timesteps=400 --start_steps=2
    --cycle_steps=2 --epoch_steps=100 --n_test_rollouts=1 --max_test_steps=1 --save_plot=false)
warned=$runs/hidden=8/seed=0 cancelled=$runs/hidden=16/seed=0

start_slurm
sweep "${flags[@]}" --grid hidden=8,16 --seeds=2 --jobs=2
array=$(<"$runs/job_id")
! sweep --resume 2>"$scratch/again.log" || fail "a queued sweep was submitted again"
grep -q "still in the queue" "$scratch/again.log" || fail "no reason given" "$scratch/again.log"

await "the first task to train" has_logged "$warned"
await "the second task to train" has_logged "$cancelled"
inside scancel "${array}_[2-3]" # scancel signals no task while others have yet to start
inside scancel --batch --signal=USR1 "${array}_0"
await "the warned task to requeue" is_pending "${array}_0"
[[ $(queue --jobs="${array}_1" --format=%T) == RUNNING ]] || fail "the other task stopped too"
inside scancel "$array"
await "the cancelled sweep to leave the queue" queue_is_empty
grep -q "0 of 4 points are finished" "$runs/compare.txt" || fail "no report" "$runs/compare.txt"

HURRY=1 sweep --resume
inside python -m mpirl.run "${flags[@]}" --hidden=16 --log_path="$scratch/unbroken" >/dev/null
await "the resumed sweep to end" queue_is_empty
cat "$runs/compare.txt"
[[ $(cut -d, -f2-4 "$runs/compare.csv" | tail -n +2 | xargs) == "hidden=8,2,400 hidden=16,2,400" ]] ||
    fail "the table lacks runs" "$runs/compare.csv"
for run in "$warned" "$cancelled"; do
    grep -q "resumed from" "$run/slurm.log" || fail "$run started again" "$run/slurm.log"
done
python compare_runs.py "$scratch/unbroken" "$cancelled"
echo "PASSED slurm_sweep.sh"
