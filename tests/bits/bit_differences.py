"""Compares the records that `bit_record.py` made of one case with two source trees."""

from itertools import zip_longest


def fault_of(record, case):
    """Return why one side's record proves nothing, or None if it is fit to compare."""
    if "error" in record:
        return f"the run failed:\n{record['error']}"
    if case.kernels and not record["calls"].get("kernels"):
        return "the C kernels did not run; they need an x86-64 CPU with AVX2"
    if case.captured and not record["calls"].get("replays"):
        return "no update was replayed from a captured graph"
    return None


def first_difference(old, new):
    """Describe the first difference between two records, or return None if they are equal."""
    for part, compare in (("tables", _compare_rows), ("tensors", _compare_tensors)):
        for source in old[part] | new[part]:
            if source not in old[part] or source not in new[part]:
                return f"{source} is {'gone' if source in old[part] else 'new'}"
            if difference := compare(old[part][source], new[part][source]):
                return f"{source}: {difference}"
    return None


def _compare_rows(old_rows, new_rows):
    for number, (old, new) in enumerate(zip_longest(old_rows, new_rows, fillvalue={}), start=1):
        for key in old | new:
            if old.get(key) != new.get(key):
                return (
                    f"row {number}: {key} was {old.get(key, 'absent')} "
                    f"and is {new.get(key, 'absent')}"
                )
    return None


def _compare_tensors(old, new):
    """Match tensors by the digest of their values, so that names and order may change."""
    lost = [name for digest, name in old.items() if digest not in new]
    gained = [name for digest, name in new.items() if digest not in old]
    if lost:
        return f"no tensor equals the commit's {lost[0]} ({len(lost)} lost, {len(gained)} new)"
    if gained:
        return f"no tensor of the commit equals {gained[0]} ({len(gained)} new)"
    return None
