"""Holds this rank's progress counter, which the watchdog's thread reads to detect a hang."""

count = 0  # of heartbeats so far
waiting = False  # whether the main thread is inside a collective


def heartbeat() -> None:
    """Tell the watchdog that this rank has advanced. Cheap enough for every step."""
    global count
    count += 1
