"""Each of a learner's optimizers logs its gradient's norm under a key of its own."""

import pytest
from runs import rows, tiny


def test_each_optimizer_has_its_key_and_gradnorm_is_the_mean_over_all_steps(tmp_path):
    tiny(tmp_path, "td3", policy_delay=2, grad_clip=0.5, total_test_rollouts=0)
    row = rows(tmp_path)[-1]
    assert row["gradnorm/actor"] != row["gradnorm/critic"]
    for key in ("gradnorm", "gradclipfrac"):
        assert row[key] == pytest.approx((row[f"{key}/actor"] + 2 * row[f"{key}/critic"]) / 3)


def test_the_optimizers_of_inner_learners_are_told_apart(tmp_path):
    tiny(tmp_path, "pearl_hierarchy", total_test_rollouts=0)
    names = "high/actor", "high/critic", "high/value", "low/actor", "low/critic", "low/alpha"
    logged = {key for key in rows(tmp_path)[-1] if key.startswith("gradnorm/")}
    assert logged == {f"gradnorm/{name}" for name in names}
