"""Reusing freed memory, and refusing work that the machine could never hold."""

import gc
import os

import numpy as np

from ..errors import ModelError

# glibc returns a freed block to the system unless it has freed a larger one before, of up to 32 MiB. Each sweep would
# then fault its temporaries in again, which is a third of a middling fit. This block's pages are never touched.
np.empty(30 * 2**20, np.uint8)


class Garbage:
    """A spent engine is a cycle of references, which Python collects by a count of objects, however large their arrays.

    This collects them once those made since the last time have read `most` entries of data.
    """

    def __init__(self, most: int) -> None:
        self._most, self._entries = most, 0.0

    def expect(self, entries: float) -> None:
        """Call before making an engine on this much data."""
        if self._entries > self._most:
            self._entries = 0.0
            gc.collect()
        self._entries += entries


def require_memory(entries: int, what: str) -> None:
    """Refuses work that needs this many float64 values at once, if the machine could never hold them."""
    if hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if 8 * entries > installed:
            raise ModelError(
                f"{what} needs about {8 * entries / 1e9:,.0f} GB, and this machine has {installed / 1e9:,.0f} GB. "
                "Use smaller plates or value shapes, or give sparse data as rows with look-ups."
            ) from MemoryError()
