"""`infer` on Dask. The `coordinator` stands for the local factors, and asks the `cluster` about each `worker`."""

from .coordinator import fit_on_cluster

__all__ = ["fit_on_cluster"]
