"""The script runs here among stand-ins for Slurm. tests/cluster/slurm.sh has the real one."""

import os
import signal
import subprocess
import sys
import time

import pytest

import mpirl
from mpirl.commands import slurm_calls, slurm_script, submit
from mpirl.commands.saved_steps import saved_steps
from mpirl.errors import UsageError

JOB = ["-np", "2", "--time=10", "--log_path=run", "--alg=td3", "--env=Pendulum-v1"]
AWKWARD = "a 'b' \"c\" $(touch made) `touch made` $HOME {x} * ; # %j"
STAND_INS = {
    "sbatch": "cat >submitted; echo 7",
    "mpiexec": r"""printf '%s\0' "$@" >arguments; exit "$STATUS" """,
    "python": 'echo "$STEPS"',
    "squeue": 'echo "$STATE"',
    "scontrol": 'echo "$*" >requeued',
}
TIMED_OUT = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"
EVERY_OTHER_CALL_FAILS = f"rm failed 2>/dev/null || {{ touch failed; {TIMED_OUT}; }}\n"


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    def write(name, body):
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    for name, body in STAND_INS.items():
        write(name, body)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(slurm_script, "find_library", lambda: "MPICH 5.0")
    for module in (slurm_script, slurm_calls):
        monkeypatch.setattr(module, "PAUSES", (0, 0, 0))
    return write


@pytest.fixture
def dry_run(capsys):
    def script(*flags):
        assert submit.main([*JOB, "--dry_run", *flags]) == 0
        return capsys.readouterr().out

    return script


def start(status=75, steps=0, restart=0, state="RUNNING None"):
    variables = {"STATUS": status, "STEPS": steps, "STATE": state, "SLURM_JOB_ID": 7}
    variables |= {"SLURM_RESTART_COUNT": restart} if restart else {}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(["bash", os.path.abspath("submitted")], env=environment, cwd="/")


def is_requeued(status=75, **launch):
    assert start(status, **launch).wait(30) == status
    if requeued := os.path.exists("requeued"):
        os.remove("requeued")
    return requeued


def test_submits_the_script_that_a_dry_run_prints(tmp_path, dry_run, capsys):
    script = dry_run("--save_path=elsewhere/policy.pt")
    assert {path.name for path in tmp_path.iterdir()} == set(STAND_INS)
    submit.main([*JOB, "--save_path=elsewhere/policy.pt"])
    assert (tmp_path / "submitted").read_text() == (tmp_path / "run/job.sh").read_text() == script
    assert "job 7" in capsys.readouterr().out


def test_sbatch_options_follow_ours_so_that_they_win(dry_run):
    script = dry_run("--partition=p", "--account", "a", "--mem=1G", "--sbatch=--job-name=x")
    directives = [line.split()[1] for line in script.splitlines() if line.startswith("#SBATCH")]
    assert directives[-5:] == [
        "--time=10",
        "--partition=p",
        "--account=a",
        "--mem=1G",
        "--job-name=x",
    ]
    assert "--ntasks=2" in directives


def test_directives_are_quoted_for_sbatch(tmp_path, dry_run):
    script = dry_run("--log_path=a %j", r'--sbatch=--comment=say "\" #1')
    assert f'#SBATCH "--output={tmp_path}/a %%j/slurm.log"\n' in script
    assert r'#SBATCH "--comment=say \"\\\" #1"' in script


def test_arguments_reach_training_as_text(tmp_path):
    flags = [f"--log_path={AWKWARD}", "--save_path", f"{AWKWARD}\\é\r\n#PBS -q other\n"]
    submit.main([*JOB, *flags])
    assert is_requeued()
    received = (tmp_path / "arguments").read_bytes().decode().split("\0")[:-1]
    assert received[-5:] == [*flags, f"--log_path={tmp_path / AWKWARD}", "--resume"]
    assert "\n#PBS" not in (tmp_path / "submitted").read_text()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("library", "flags", "expected"),
    [
        ("MPICH 5.0", ["--launcher=srun"], 'srun --mpi="${SLURM_MPI_TYPE:-pmi2}"'),
        ("MPICH 5.0", [], "/mpiexec -n 2"),
        ("Open MPI 4.1", [], "export OMPI_MCA_hwloc_base_binding_policy=none"),
        ("Cray MPICH 8.1", ["--launcher=srun"], "\nsrun --export"),
        ("Intel MPI 2021.9", ["--launcher=srun"], "export I_MPI_PMI_LIBRARY="),
        ("Open MPI 4.1", ["--launcher=srun"], 'srun --mpi="${SLURM_MPI_TYPE:-pmix}"'),
    ],
)
def test_the_launcher_fits_the_library(dry_run, monkeypatch, library, flags, expected):
    monkeypatch.setattr(slurm_script, "find_library", lambda: library)
    assert expected in dry_run(*flags)


@pytest.mark.parametrize(
    ("status", "state", "expected"),
    [
        (0, "RUNNING None", False),
        (2, "RUNNING None", False),
        (1, "RUNNING None", True),
        (75, "RUNNING None", True),
        (75, "COMPLETING None", False),  # scancel
        (75, "COMPLETING TimeLimit", True),
    ],
)
def test_what_is_requeued(status, state, expected):
    submit.main(JOB)
    assert is_requeued(status, state=state) == expected


def test_gives_up_after_three_restarts_in_a_row_without_progress():
    submit.main(JOB)
    steps = [5, 5, 5, 9, 9, 4, 9]  # 4: the newest checkpoint was damaged
    outcomes = [is_requeued(steps=count, restart=number) for number, count in enumerate(steps)]
    assert outcomes == [True] * 6 + [False]
    assert is_requeued(steps=9), "a new job gets new tries"


def test_mpirun_is_spared_the_sites_mpi_plugin(stand_in, monkeypatch):
    monkeypatch.setenv("SLURM_MPI_TYPE", "pmix")
    stand_in("mpiexec", "[[ $SLURM_MPI_TYPE == none ]] && exit 75")
    submit.main(JOB)
    assert is_requeued()


def test_without_mpirun_the_job_uses_srun(dry_run, monkeypatch):
    monkeypatch.setattr(slurm_script, "find_mpirun", lambda: None)
    assert "\nsrun --mpi" in dry_run()
    with pytest.raises(UsageError, match="use --launcher=srun"):
        dry_run("--launcher=mpirun")


def test_the_warning_becomes_a_stop_file_and_the_launchers_status_counts(tmp_path, stand_in):
    awaiting = "for _ in {1..300}; do [[ -e run/mpirl.stop ]] && break; sleep 0.1; done"
    # Like a run that is only starting, it removes the first request. USR1 would kill it.
    stand_in("mpiexec", f"touch ready; {awaiting}; rm run/mpirl.stop; {awaiting}; exit 75")
    submit.main(JOB)
    job = start()
    while not (tmp_path / "ready").exists() and job.poll() is None:
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(20) == 75
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert not (tmp_path / "run/mpirl.stop").exists()


def test_a_job_requeues_despite_a_busy_controller_and_the_users_filters(stand_in, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    filtered = '[[ $SQUEUE_PARTITION$SLURM_CLUSTERS ]] || echo "$STATE"'
    stand_in("squeue", EVERY_OTHER_CALL_FAILS + filtered)
    stand_in("scontrol", EVERY_OTHER_CALL_FAILS + STAND_INS["scontrol"])
    submit.main(JOB)
    assert is_requeued()
    assert not is_requeued(state="COMPLETING None")


def test_if_squeue_never_answers_term_tells_whether_the_job_was_cancelled(stand_in):
    stand_in("squeue", TIMED_OUT)
    submit.main(JOB)
    assert is_requeued()
    stand_in("mpiexec", "kill -TERM $PPID; sleep 0.2; exit 75")
    assert not is_requeued()


def test_a_scancel_between_two_attempts_to_requeue_holds(stand_in):
    stand_in("squeue", '[[ -e cancelled ]] && echo "COMPLETING None" || echo "$STATE"')
    cancelling = f"[[ -e cancelled ]] || {{ touch cancelled; kill -TERM $PPID; {TIMED_OUT}; }}\n"
    stand_in("scontrol", cancelling + STAND_INS["scontrol"])
    submit.main(JOB)
    assert not is_requeued()


@pytest.mark.parametrize("got_through", [False, True])
def test_a_timeout_of_sbatch_ends_in_exactly_one_job(tmp_path, stand_in, capsys, got_through):
    queueing = 'echo "7 ${2#--comment=}" >>queue'
    first_call = f"{queueing}; {TIMED_OUT}" if got_through else TIMED_OUT
    stand_in("sbatch", f"mkdir called && {{ {first_call}; }}; {queueing}; echo 7")
    stand_in("squeue", EVERY_OTHER_CALL_FAILS + "cat queue")
    submit.main(JOB)
    assert "job 7" in capsys.readouterr().out
    assert (tmp_path / "queue").read_text().count("\n") == 1


def test_the_users_variables_cannot_override_the_job(tmp_path, stand_in, monkeypatch):
    """sbatch prefers its variables to a script's options, and its command line to both."""
    harmful = ["SBATCH_ARRAY_INX", "SBATCH_WAIT", "SLURM_CPU_BIND", "SLURM_RESTART_COUNT", "PMI_FD"]
    for name in (*harmful, "SBATCH_QOS", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "1")
    stand_in("sbatch", r"""printf '%s\n' "$@" >options; compgen -e >variables; echo 7""")
    submit.main([*JOB, f"--sbatch=--comment={AWKWARD}\\"])
    expected = {"--requeue", "--signal=B:USR1@120", "--time=10", f"--comment={AWKWARD}\\"}
    assert expected < set((tmp_path / "options").read_text().splitlines())
    assert set((tmp_path / "variables").read_text().split()) & {*harmful, "SBATCH_QOS"} == {
        "SBATCH_QOS"
    }


def test_the_ranks_share_a_node_unless_slurm_or_the_user_objects(tmp_path, stand_in, dry_run):
    assert "#SBATCH --nodes=1\n" in dry_run()
    assert "--nodes=1" not in dry_run("--sbatch=--ntasks-per-node=1")
    refusal = "{ echo 'Requested node configuration is not available' >&2; exit 1; }"
    stand_in("sbatch", f"[[ $* == *--nodes=1* ]] && {refusal}\n{STAND_INS['sbatch']}")
    submit.main(JOB)
    assert "--nodes=1" not in (tmp_path / "run/job.sh").read_text()


@pytest.mark.parametrize(
    ("squeue", "expected"),
    [
        ("echo COMPLETED; echo CONFIGURING", True),
        ("[[ ! $SQUEUE_STATES && $* == *--clusters=far* ]] && echo COMPLETING", True),
        ("echo CANCELLED", False),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", False),
    ],
)
def test_whether_a_sweeps_array_is_still_queued(stand_in, monkeypatch, squeue, expected):
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    stand_in("squeue", EVERY_OTHER_CALL_FAILS + squeue)
    assert slurm_calls.is_queued("7;far") == expected
    stand_in("squeue", TIMED_OUT)
    with pytest.raises(UsageError, match="cannot tell"):
        slurm_calls.is_queued("7")


def test_a_new_checkpoint_alone_is_no_progress(tmp_path):
    run = tmp_path / "run"
    assert saved_steps(run) == 0
    small = {"hidden": 8, "n_test_rollouts": 0, "stall_seconds": 0, "log_path": run}
    mpirl.train("td3", "Pendulum-v1", num_timesteps=20, **small)
    mpirl.train(resume=True, num_timesteps=40, max_seconds=1e-9, **small)
    assert len(list(run.glob("checkpoints/*"))) == 2
    assert saved_steps(run) == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (JOB[2:], "required: -np"),
        ([*JOB, "-np", "0"], "1 or more"),
        (JOB[:3], "needs --log_path"),
        ([*JOB, "--hiden=3"], "did you mean hidden"),
        ([*JOB, "--gamma=2"], "gamma=2 is not valid"),
        ([*JOB, "--env_kwargs", '{"G": 1}'], "cannot make the environment"),
        ([*JOB, "--workers=1"], "2 ranks are more"),
        ([*JOB, "--sbatch=exclusive"], "with its dashes"),
        ([*JOB, "--account=a\ntouch made"], "line break"),
        ([*JOB, "--log_path=sbatch/run"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_queue(tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        submit.main(arguments)
    assert {path.name for path in tmp_path.iterdir()} == set(STAND_INS)


def test_a_folder_is_used_once_slurm_takes_its_job(stand_in):
    stand_in("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    with pytest.raises(UsageError, match="Slurm refused the job: .* invalid partition"):
        submit.main(JOB)
    stand_in("sbatch", STAND_INS["sbatch"])
    submit.main(JOB)
    with pytest.raises(UsageError, match="add --resume"):
        submit.main(JOB)
    assert submit.main([*JOB, "--resume"]) == 0


def test_a_missing_sbatch_is_one_line(mpirun, monkeypatch):
    monkeypatch.undo()
    result = mpirun(None, "-m", "mpirl", "submit", *JOB, env={"PATH": ""})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "no sbatch" in result.stderr
