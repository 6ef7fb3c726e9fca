"""`bin/compare-bits` covers every algorithm, sees each kind of difference, and ignores names."""

from copy import deepcopy

import pytest
from bits.bit_cases import CASES, algorithm_of
from bits.bit_differences import fault_of, first_difference

from mpirl.algorithms import ALGORITHMS

RECORD = {
    "tables": {"progress.csv": [{"epoch": "0"}, {"epoch": "1", "loss": "0.25"}]},
    "tensors": {"policy.pt": {"digest a": "actor", "digest b": "normalizer"}},
    "calls": {"kernels": 9, "replays": 4},
}


def test_every_algorithm_has_a_case_of_its_name():
    assert set(map(algorithm_of, CASES)) == set(ALGORITHMS) <= set(CASES)


def test_tensors_may_be_renamed_and_reordered():
    renamed = RECORD | {"tensors": {"policy.pt": {"digest b": "statistics", "digest a": "pi"}}}
    assert first_difference(RECORD, renamed) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, _: rows[1].update(loss="0.26"), "row 2: loss was 0.25 and is 0.26"),
        (lambda rows, _: rows[0].update(loss="1.0"), "row 1: loss was absent and is 1.0"),
        (lambda rows, _: rows.pop(), "row 2: epoch was 1 and is absent"),
        (lambda _, files: files["policy.pt"].pop("digest a"), "equals the commit's actor"),
        (lambda _, files: files["policy.pt"].update(c="critic"), "commit equals critic"),
        (lambda _, files: files.clear(), "policy.pt is gone"),
        (lambda _, files: files.update({"model.pt": {}}), "model.pt is new"),
    ],
)
def test_a_difference_is_named(change, message):
    changed = deepcopy(RECORD)
    change(changed["tables"]["progress.csv"], changed["tensors"])
    assert message in first_difference(RECORD, changed)


def test_a_run_that_failed_or_took_the_slow_path_proves_nothing():
    assert fault_of(RECORD, CASES["sac"]) is None
    assert "ValueError" in fault_of({"error": "ValueError"}, CASES["sac"])
    assert "kernels did not run" in fault_of(RECORD | {"calls": {}}, CASES["sac"])
    assert "captured" in fault_of(RECORD | {"calls": {"kernels": 9}}, CASES["sac"])
