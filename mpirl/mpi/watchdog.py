"""Ends a job in which no rank advances, and names the rank that the others are waiting for.

Each rank's thread publishes a heartbeat in a small file. Time is counted in the thread's own ticks,
never read from a file or another host, so clocks may differ and the job may be suspended.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from mpirl.mpi import abort, progress, sentinel

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpirl.mpi.world import World


_QUESTION_TAG, _ANSWER_TAG = 2, 3
_active: Watchdog | None = None


class Heartbeat(NamedTuple):
    """A heartbeat: one rank's report of its progress, from which the watchdog detects a hang."""

    serial: int  # rises with each one, so that a reader can tell new from old
    limit: float  # how long this rank may go without advancing
    idle: float = 0.0  # seconds since it last advanced
    waiting: bool = False  # whether it is inside a collective
    stack: str = ""  # of its main thread, once it is overdue


@contextmanager
def extended_timeout() -> Iterator[None]:
    """Give a slow blocking call, such as an fsync, more time before the watchdog ends the job.

    The block gets ten times the stall limit, and at least 10 minutes.
    """
    if (watchdog := _active) is None:
        yield
        return
    before = watchdog.limit
    watchdog.set_limit(max(10 * watchdog.stall_seconds, 600))
    try:
        yield
    finally:
        watchdog.set_limit(before)


class Watchdog:
    """Ends the job if no rank advances for ``stall_seconds`` inside a ``with`` block.

    A rank advances by calling ``progress.heartbeat`` or by finishing a collective. A limit of 0
    disables the watchdog. Entering is collective.
    """

    def __init__(self, world: World, folder: Path, stall_seconds: float) -> None:
        self.world = world
        self.folder = folder
        self.stall_seconds = self.limit = stall_seconds
        self._tick = min(1.0, stall_seconds / 4)
        self._idle = 0.0  # seconds since this rank last advanced
        self._count = progress.count  # at the last tick
        self._serial = 0
        self._heartbeats: dict[int, Heartbeat] = {}  # the latest of each rank
        self._silence = [0.0] * world.size  # seconds since each rank's latest heartbeat
        self._main_thread = threading.get_ident()
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        # Any three ranks will do, and spare a shared file system the reads of all the others.
        self._is_watcher = world.rank in (0, world.size // 2, world.size - 1)
        self._channel = abort.channel_for_threads(world.comm)
        self._sending: list[MPI.Request] = []

    def __enter__(self) -> Self:
        global _active
        if not self.stall_seconds:
            return self
        self.folder.mkdir(parents=True, exist_ok=True)
        self._job = self.world.broadcast_object(uuid.uuid4().hex[:12])
        if self.world.rank == 0:
            for path in self.folder.glob("heartbeat-*"):
                if self._job not in path.name:
                    path.unlink(missing_ok=True)
        self._start_sentinel()
        self._thread = threading.Thread(target=self._watch, name="mpirl-watchdog", daemon=True)
        self._thread.start()
        self._publish()
        _active = self
        return self

    def __exit__(self, *exception: object) -> None:
        global _active
        if self.stall_seconds:
            _active = None
            self._stop.set()
            self._thread.join()
            self._cleanup.close()
            self._path(self.world.rank).unlink(missing_ok=True)

    def set_limit(self, seconds: float) -> None:
        """Set how long this rank may go without progress, and tell the other ranks at once.

        It is published now, since the next call may keep the GIL.
        """
        self._idle = 0.0
        self.limit = seconds
        progress.heartbeat()
        self._publish()

    def _path(self, rank: int | str, suffix: str = "json") -> Path:
        return self.folder / f"heartbeat-{self._job}-{rank}.{suffix}"

    def _start_sentinel(self) -> None:
        """Start the process that reports this rank's crash or freeze, and send it stack dumps."""
        path = self._path(self.world.rank, "stack")
        self._cleanup.callback(path.unlink, missing_ok=True)
        stack_file = self._cleanup.enter_context(path.open("w"))
        line = abort.rank_line(self.world.rank, self.world.host, "").rstrip("\n")
        arguments = [os.getpid(), path, self._path("all", "verdict"), line, self._tick]
        self._sentinel = subprocess.Popen(
            [*sentinel.command(), *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=abort.report_descriptor,
            start_new_session=True,  # out of reach of the signals that launchers forward
        )
        self._cleanup.enter_context(self._sentinel)
        self._cleanup.callback(self._sentinel.kill)
        if faulthandler.is_enabled():
            self._cleanup.callback(faulthandler.enable, abort.report_descriptor)
        else:
            self._cleanup.callback(faulthandler.disable)
        faulthandler.enable(stack_file)
        faulthandler.register(signal.SIGURG, stack_file)
        self._cleanup.callback(faulthandler.unregister, signal.SIGURG)

    def _publish(self) -> Heartbeat:
        """Send this rank's heartbeat to its file and to the process that watches it; return it."""
        with self._lock:
            frame = sys._current_frames().get(self._main_thread)
            overdue = frame and self._idle >= self.limit
            stack = "".join(traceback.format_stack(frame, limit=30)) if overdue else ""
            del frame  # or the main thread's locals would outlive their function
            self._serial += 1
            heartbeat = Heartbeat(self._serial, self.limit, self._idle, progress.waiting, stack)
            with suppress(OSError):
                assert self._sentinel.stdin
                self._sentinel.stdin.write(f"{self._thread.native_id} {self.limit}\n".encode())
            # In place and closed each time, which is what NFS promises to show other hosts. A full
            # disk is no stall: the roll call still reaches this rank.
            with suppress(OSError):
                descriptor = os.open(self._path(self.world.rank), os.O_WRONLY | os.O_CREAT, 0o666)
                with open(descriptor, "w") as file:
                    file.write(json.dumps(heartbeat) + "\n")
            return heartbeat

    def _watch(self) -> None:
        """Run the watchdog's thread, which sends heartbeats and ends the job if all ranks hang.

        It publishes at each tick, and checks the other ranks only while this one is idle.
        """
        last = time.monotonic()
        while not self._stop.wait(self._tick):
            now = time.monotonic()
            elapsed = min(now - last, 2 * self._tick)  # more means we were suspended
            last = now
            self._idle = self._idle + elapsed if progress.count == self._count else 0.0
            self._count = progress.count
            self._answer_roll_calls(self._publish())
            if self._idle <= (0 if self._is_watcher else self.limit):
                self._heartbeats = {}
                self._silence = [0.0] * self.world.size
                continue
            self._read_files(elapsed)
            if self._all_overdue():
                self._roll_call()
                if self._all_overdue() and not self._stop.is_set():
                    self._report_stall()

    def _read_files(self, elapsed: float) -> None:
        """Read every rank's heartbeat file, ``elapsed`` seconds after the last reading."""
        for rank in range(self.world.size):
            self._silence[rank] += elapsed
            with suppress(OSError, ValueError, TypeError), self._path(rank).open() as file:
                self._note_heartbeat(rank, Heartbeat(*json.loads(file.readline())))

    def _note_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        if rank not in self._heartbeats or heartbeat.serial > self._heartbeats[rank].serial:
            self._heartbeats[rank] = heartbeat
            self._silence[rank] = 0.0

    def _latest(self, rank: int) -> Heartbeat:
        return self._heartbeats.get(rank, Heartbeat(0, self.stall_seconds))

    def _all_overdue(self) -> bool:
        """Return whether every rank has gone without progress for longer than its time limit."""
        return progress.count == self._count and all(
            self._latest(rank).idle + silence >= self._latest(rank).limit
            for rank, silence in enumerate(self._silence)
        )

    def _roll_call(self) -> None:
        """Ask every rank for its heartbeat over MPI, since files on NFS or Lustre can be stale."""
        channel = self._channel
        for rank in range(self.world.size):
            if rank != self.world.rank:
                self._send(self.world.rank, rank, _QUESTION_TAG)
        self._silence = [silence + 1 for silence in self._silence]
        rounds = 10 if self.world.size > 1 else 0
        for _ in range(rounds):
            if self._stop.wait(0.1 + self._tick / 5):
                break
            self._answer_roll_calls(self._publish())
            while channel and channel.iprobe(tag=_ANSWER_TAG):
                rank, heartbeat = channel.recv(tag=_ANSWER_TAG)
                self._note_heartbeat(rank, heartbeat)
        self._read_files(0.0)
        self._note_heartbeat(self.world.rank, self._publish())

    def _answer_roll_calls(self, heartbeat: Heartbeat) -> None:
        """Send this rank's heartbeat to each rank that has asked for it."""
        while self._channel and self._channel.iprobe(tag=_QUESTION_TAG):
            asker = self._channel.recv(tag=_QUESTION_TAG)
            self._send((self.world.rank, heartbeat), asker, _ANSWER_TAG)

    def _send(self, message: object, rank: int, tag: int) -> None:
        # Never waits, as the receiver may be stopped; a request must live until it completes.
        self._sending = [request for request in self._sending if not request.Test()]
        if self._channel:
            self._sending.append(self._channel.isend(message, rank, tag))

    def _report_stall(self) -> None:
        """End a hung job, and show the stack of the rank that the others most likely wait for."""
        ranks = range(self.world.size)
        silent = [rank for rank in ranks if self._silence[rank]]
        stuck = [rank for rank in ranks if rank not in silent and not self._latest(rank).waiting]
        # A rank that has left the block has removed its file, and is silent for good reason.
        stopped = [rank for rank in silent if self._path(rank).exists()]
        culprits = stopped or stuck or silent
        rank = culprits[0] if culprits else self.world.rank
        seconds = f"{self._latest(rank).limit:g} s"
        if rank in silent:
            cause = f"stalled: no sign of life for {seconds} (stopped, or frozen in native code)"
            stack = sentinel.read_main_stack(self._path(rank, "stack"))
        else:
            where = "outside any collective" if stuck else "with all ranks in different collectives"
            cause = f"stalled: no progress for {seconds}, {where}"
            stack = "Stack (most recent call last):\n" + self._latest(rank).stack
        if len(culprits) > 1:
            cause += f"; likewise {len(culprits) - 1} more"
        if not sentinel.claim(self._path("all", "verdict")) and self._stop.wait(4):
            return
        abort.end_job(stack + abort.rank_line(rank, self.world.hosts[rank], cause))
