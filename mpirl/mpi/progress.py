"""This rank's signs of life: the main thread writes them and the watchdog's thread reads them."""

count = 0
waiting = False  # inside a collective


def heartbeat() -> None:
    """Tell the watchdog that this rank has advanced. Cheap enough for every step."""
    global count
    count += 1
