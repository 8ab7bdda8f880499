"""`infer` on Dask. The `coordinator` stands for the local factors, and asks the `cluster` about each `worker`."""

from .coordinator import distributed_engine

__all__ = ["distributed_engine"]
