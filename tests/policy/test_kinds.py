import subprocess
import sys

from mpirl.policy.kinds import ACTORS, POLICY_STATES, actor_class, policy_state_class


def test_each_kind_names_the_class_that_writes_it():
    assert [actor_class(kind).kind for kind in ACTORS] == list(ACTORS)
    assert [policy_state_class(kind).kind for kind in POLICY_STATES] == list(POLICY_STATES)


def test_loading_a_policy_imports_no_model_of_another_method():
    code = "import sys, mpirl.policy.loading; sys.exit('mpirl.nets.models' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=100).returncode == 0
