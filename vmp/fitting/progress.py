"""A progress bar, which by default shows only on a long run that someone is watching."""

import sys
import time
from typing import Any

_DELAY = 1.0  # seconds


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._from = time.perf_counter() + (0.0 if wanted else _DELAY if wanted is None and watched else float("inf"))
        self._bar: Any = None
        self._sweeps = 0

    def sweep(self, elbo: float, start: int = 0) -> None:
        self._sweeps += 1
        if self._bar is None and time.perf_counter() >= self._from:
            from tqdm import tqdm

            self._bar = tqdm(desc="vmp", unit=" sweeps", initial=self._sweeps - 1)
        if self._bar is not None:
            self._bar.set_postfix_str(f"start {start + 1}, ELBO {elbo:.10g}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
