"""`infer` on Dask: the `engine` sees `remote` q-factors, and asks the `cluster` about each worker's `holder`."""

from .engine import distributed_engine

__all__ = ["distributed_engine"]
