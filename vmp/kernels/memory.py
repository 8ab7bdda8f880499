"""Reusing freed memory, and refusing work that the machine could never hold."""

import os

import numpy as np

from ..errors import ModelError

# glibc returns a freed block to the system unless it has freed a larger one before, of up to 32 MiB. Each sweep would
# then fault its temporaries in again, which is a third of a middling fit. This block's pages are never touched.
np.empty(30 * 2**20, np.uint8)


def require_memory(entries: int, what: str) -> None:
    """Refuses work that needs this many float64 values at once, if the machine could never hold them."""
    if hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if 8 * entries > installed:
            raise ModelError(
                f"{what} needs about {8 * entries / 1e9:,.0f} GB, and this machine has {installed / 1e9:,.0f} GB. "
                "Use smaller plates or value shapes, or give sparse data as rows with look-ups."
            ) from MemoryError()
