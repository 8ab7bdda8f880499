"""One pool of threads for every pass over a plate."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from .limits import serial_blas, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_ALL = 0  # every usable core, which a small call need never count
_pool = cache(ThreadPoolExecutor)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child has none of the threads


@contextmanager
def using_threads(threads: int | None = None) -> Iterator[None]:
    """Give `parallel_map` this many threads (by default, every core that the process may use), and BLAS one.

    Idle BLAS threads spin against the pool, and their number would change the rounding.
    Inside another such context, the outer one holds.
    """
    if _threads.get() is not None:
        yield
        return
    token = _threads.set(threads or _ALL)
    try:
        with serial_blas():
            yield
    finally:
        _threads.reset(token)


def split(length: int, parts: int) -> list[slice]:
    """At most `parts` near-equal slices of `range(length)`."""
    parts = max(1, min(parts, length))
    return [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order.

    Cut the work by its size and never by the number of threads, so that results repeat exactly.
    """
    threads = _threads.get()
    if len(items) < 2 or (threads := usable_cores() if threads == _ALL else threads) == 1:
        return [function(item) for item in items]
    if threads is None:
        with using_threads():
            return parallel_map(function, items)
    results: list[Any] = [None] * len(items)
    # A cancelled helper stays in the pool's queue for a while, so `work` must not hold on to the function's arrays.
    waiting = [(position, function, item) for position, item in enumerate(items)][::-1]

    def work() -> None:
        token = _threads.set(1)  # a nested map must not wait on its own pool
        try:
            while True:
                try:
                    position, call, item = waiting.pop()
                except IndexError:
                    return
                results[position] = call(item)
        finally:
            waiting.clear()  # after an error or Ctrl-C, the other threads stop too
            _threads.reset(token)

    helpers = [
        _pool(threads - 1).submit(copy_context().run, serial_blas()(work)) for _ in range(min(threads, len(items)) - 1)
    ]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results
