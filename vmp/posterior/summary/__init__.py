"""`fit.summary()`: labelled means, sds and intervals."""

from .choosing import summarize
from .table import Table

__all__ = ["Table", "summarize"]
