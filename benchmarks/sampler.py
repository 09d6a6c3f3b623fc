"""Runs the executor, and samples its Python stack by CPU time.

SIGUSR1 writes the seconds spent in each stack since the last such signal to `stacks.json`.
"""

import gc
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import orjson

from surefill_executor import service

INTERVAL_S = 0.001
COLLECTOR, OTHER_THREADS = "gc", "threads"


class Sampler:
    """A signal's handler runs between bytecodes, so native code counts for the frame that follows it."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._sampled_at, self._others_s = time.thread_time(), 0.0
        self._collecting_since: float | None = None

    def on_timer(self, _signal: int, frame: FrameType | None) -> None:
        if self._collecting_since is not None:
            return
        stack, now = [], time.thread_time()
        while frame:
            stack.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}")
            frame = frame.f_back
        self._seconds[" ".join(stack)] += now - self._sampled_at
        self._sampled_at = time.thread_time()

    def on_collection(self, _phase: str, _details: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if self._collecting_since is None:
            self._collecting_since = time.thread_time()
            return
        took_s = time.thread_time() - self._collecting_since
        self._seconds[COLLECTOR] += took_s
        self._sampled_at, self._collecting_since = self._sampled_at + took_s, None

    def on_request(self, _signal: int, _frame: FrameType | None) -> None:
        others_s = time.process_time() - time.thread_time()
        self._seconds[OTHER_THREADS], self._others_s = others_s - self._others_s, others_s
        Path("stacks.part").write_bytes(orjson.dumps(self._seconds))
        Path("stacks.part").rename("stacks.json")
        self._seconds.clear()


if __name__ == "__main__":
    sampler = Sampler()
    gc.callbacks.append(sampler.on_collection)
    signal.signal(signal.SIGUSR1, sampler.on_request)
    signal.signal(signal.SIGPROF, sampler.on_timer)
    signal.setitimer(signal.ITIMER_PROF, INTERVAL_S, INTERVAL_S)
    service.main()
