"""How many cores this process may use, and BLAS's share of them."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

# Job schedulers, joblib and Dask give a worker its share through these.
_VARIABLES = "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "PYTHON_CPU_COUNT", "SLURM_CPUS_PER_TASK"


def usable_cores() -> int:
    """The least of the process's affinity, its container's quota and its environment's limits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    stated = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)  # OpenMP lists its levels
    limits = [int(text) for text in stated if text.isdecimal() and int(text)]
    return math.ceil(min(cores, cpu_quota(), *limits))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that Linux allows the process's control group and those above it."""
    quota, mount = math.inf, root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1 or 2
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):  # a container sees its own group at the top
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    words = " ".join((mount / ("cpu" if controllers else "") / folder / x).read_text() for x in files)
                    time, period = map(int, words.split())
                    quota = min(quota, time / period) if time > 0 else quota
    return quota


@cache
def _libraries() -> tuple[list[Any], list[Any]]:
    """The BLAS libraries whose limit holds for the thread that sets it, and those where it holds for the process."""
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    openmp = [x for x in found if x.internal_api == "openblas" and x.threading_layer == "openmp" and os.name != "nt"]
    own = [x for x in found if x.internal_api == "mkl" or x in openmp]
    return own, [x for x in found if x not in own]


def _limit(libraries: list[Any], counts: list[int]) -> list[int]:
    """Sets each library's number of threads, and returns what they were."""
    before = [library.num_threads for library in libraries]
    for library, old, new in zip(libraries, before, counts):
        if old != new:
            # OpenBLAS obeys only the thread that last limited it, and the last fit to end may be in another.
            release = getattr(library, "clear_controlling_thread", lambda force: None)
            release(force=True)
            library.set_num_threads(new)
            release(force=False)
    return before


class _SharedLimit:
    """One thread for the process-wide libraries, from the first entry until the last exit."""

    def __init__(self) -> None:
        self.lock, self.holders, self.found = threading.Lock(), 0, list[int]()

    def __enter__(self) -> None:
        with self.lock:
            if not self.holders:
                self.found = _limit(_libraries()[1], [1] * len(_libraries()[1]))
            self.holders += 1

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.holders -= 1
            if not self.holders:
                _limit(_libraries()[1], self.found)


_shared = _SharedLimit()
if hasattr(os, "register_at_fork"):  # the thread that held the lock does not follow into a child
    os.register_at_fork(after_in_child=lambda: setattr(_shared, "lock", threading.Lock()))


@contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS has one thread in the calling thread. It is left as it was found, however several such contexts overlap."""
    own = _libraries()[0]
    found = _limit(own, [1] * len(own))
    try:
        with _shared:
            yield
    finally:
        _limit(own, found)
