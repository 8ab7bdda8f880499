"""A fit keeps to the cores that it is given, and leaves BLAS as it was."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from vmp.kernels import limits
from vmp.kernels.threads import parallel_map, using_threads


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(limits, "cpu_quota", lambda: math.inf)
    for name in limits._VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "environment, cores",
    [
        ({}, 64),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "8", "NUMBA_NUM_THREADS": "3"}, 3),
        ({"SLURM_CPUS_PER_TASK": "100"}, 64),
        ({"OMP_NUM_THREADS": "", "PYTHON_CPU_COUNT": "default", "SLURM_CPUS_PER_TASK": "0"}, 64),
    ],
)
def test_the_environment_limits_the_cores(environment, cores, large_host, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert limits.usable_cores() == cores


def test_a_quota_of_under_one_core_gives_one_thread_unless_more_are_asked_for(large_host, monkeypatch):
    monkeypatch.setattr(limits, "cpu_quota", lambda: 0.5)
    assert set(parallel_map(lambda _: threading.get_ident(), range(1000))) == {threading.get_ident()}
    both = threading.Barrier(2)
    with using_threads(2):
        assert sorted(parallel_map(lambda _: both.wait(10), [0, 1])) == [0, 1]


@pytest.mark.parametrize(
    "groups, files, quota",
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("3:memory:/x\n2:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 0.5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_a_containers_quota_is_read(groups, files, quota, tmp_path):
    for name, text in ({f"sys/fs/cgroup/{x}": files[x] for x in files} | {"proc/self/cgroup": groups}).items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert limits.cpu_quota(tmp_path) == quota


def blas():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.parametrize("first_in, first_out", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_overlapping_fits_leave_blas_as_they_found_it(first_in, first_out):
    limits._libraries.cache_clear()  # other tests load further copies of BLAS
    with ThreadPoolExecutor(1) as other, threadpool_limits(2, "blas"):
        threads, fits = (
            [lambda call: call(), lambda call: other.submit(call).result()],
            [using_threads(), using_threads()],
        )
        for i in (first_in, 1 - first_in):
            threads[i](fits[i].__enter__)
        for i in (first_out, 1 - first_out):
            assert threads[i](blas) == {1}
            threads[i](lambda i=i: fits[i].__exit__(None, None, None))
        assert blas() == {2}


def test_a_limit_that_holds_for_one_thread_is_set_in_the_helpers_too(monkeypatch):
    class LikeMKL(threading.local):
        num_threads = 8

        def set_num_threads(self, count):
            self.num_threads = count

    library, both = LikeMKL(), threading.Barrier(2)
    monkeypatch.setattr(limits, "_libraries", lambda: ([library], []))
    with using_threads(2):
        assert parallel_map(lambda _: (both.wait(10), library.num_threads)[1], [0, 1]) == [1, 1]
    assert library.num_threads == 8
