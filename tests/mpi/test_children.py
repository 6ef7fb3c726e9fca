"""A request to stop must not harm a rank's child programs, and they must not outlive the rank."""

import os
import signal
import subprocess

import pytest

from mpirl.mpi import signals
from mpirl.mpi.children import shielding_children

# Its launcher gets the signal, and passes it on to the rank's process group.
RANK = """
import os, signal, subprocess, sys, time, psutil
from mpirl.mpi import signals
from mpirl.mpi.children import shielding_children

pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with signals.catching(), shielding_children():
    children = [subprocess.Popen(words, **pipes) for words in (["cat"], ["sh", "-c", "cat; true"])]
    time.sleep(0.2)
    if sys.argv[1] == "SIGUSR1":
        launcher = psutil.Process().parent()
        (launcher.parent() if "proxy" in launcher.name() else launcher).send_signal(signal.SIGUSR1)
    else:  # Open MPI's launcher would kill the rank
        os.killpg(0, signal.Signals[sys.argv[1]])
    while not signals.received():
        time.sleep(0.01)
    print([child.communicate(b"alive")[0] for child in children])
"""


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_children_survive_what_a_launcher_passes_on(mpirun, name):
    result = mpirun(1, "-c", RANK, name, timeout=60)
    assert result.stdout.strip() == "[b'alive', b'alive']", result.stderr


def test_a_child_survives_slurms_usr1_and_can_still_be_terminated():
    start = subprocess.Popen.__init__
    with signals.catching(), shielding_children():
        child = os.posix_spawnp("sleep", ["sleep", "60"], os.environ)
        os.kill(child, signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        assert signals.received() == "SIGUSR1"
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert signals.received() is None
    assert subprocess.Popen.__init__ is start
    assert signal.SIGUSR1 not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


@pytest.mark.parametrize("own", [{"start_new_session": True}, {"preexec_fn": os.setsid}])
def test_a_caller_may_choose_the_group_and_a_good_end_kills_nothing(own):
    with signals.catching(), shielding_children():
        children = [subprocess.Popen(["sleep", "60"], **options) for options in (own, {})]
    assert os.getpgid(children[0].pid) == children[0].pid
    for child in children:
        child.terminate()
        assert child.wait() == -signal.SIGTERM


def test_children_end_with_a_killed_rank(mpirun):
    rank = """
import os, subprocess
from mpirl.mpi.children import shielding_children
with shielding_children():
    subprocess.Popen(["sleep", "100"])
    os.kill(os.getpid(), 9)
"""
    assert mpirun(None, "-c", rank, timeout=30).returncode == -9  # and it looks for leftovers
