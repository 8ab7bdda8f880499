"""Files that are truncated, foreign, damaged or newer, and saves that do not finish."""

import io
import json
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.storage import models
from tests.storage.models import graph_of, quietly, unfinished


@pytest.fixture
def path(tmp_path):
    unfinished(models.mixed).save(tmp_path / "fit.vmp")
    return tmp_path / "fit.vmp"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, contents):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_every_truncation_is_named(path):
    whole = path.read_bytes()
    for length in [*range(60), *range(60, len(whole), 23), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(vmp.DataError, match="fit.vmp' is truncated"):
            vmp.load(path)


def test_a_changed_byte_is_refused_or_harmless(path):
    whole, rng, fit, refused = path.read_bytes(), np.random.default_rng(0), unfinished(models.mixed), 0
    for position in rng.integers(len(whole), size=300):
        damaged = bytearray(whole)
        damaged[position] ^= int(rng.integers(1, 256))
        path.write_bytes(damaged)
        try:
            loaded = vmp.load(path)
        except vmp.DataError as error:
            refused += "fit.vmp" in str(error)
        else:  # in the archive's bookkeeping, such as a date
            assert loaded.resume().elbo() == approx(fit.elbo, rel=1e-12)
    assert refused > 200


def leaves(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from leaves(inner)


@pytest.mark.parametrize("model", [models.mixed, models.hmm, models.mixture])
def test_an_edited_document_gives_a_clear_error_or_a_usable_fit(model, path):
    unfinished(model).save(path)
    contents, rng, refused = members(path), np.random.default_rng(0), 0
    for _ in range(80):
        document = json.loads(contents["vmp.json"])
        places = list(leaves(document))
        holder, key = places[rng.integers(len(places))]
        holder[key] = [None, -1, 10**12, "os.system", [], {}, {"custom": "eval"}, {"array": 0}][rng.integers(8)]
        rewrite(path, contents | {"vmp.json": json.dumps(document)})
        try:
            loaded = vmp.load(path)
        except (vmp.DataError, vmp.ModelError):
            refused += 1
        else:
            assert all(np.isfinite(loaded[name].mean).all() for name in loaded)
    assert refused > 40


def test_foreign_files(path):
    arrays = io.BytesIO()
    np.savez(arrays, x=np.ones(3))
    for content in (b"a,b\n1,2\n", pickle.dumps(unfinished(models.mixed)), arrays.getvalue(), bytes(100)):
        path.write_bytes(content)
        with pytest.raises(vmp.DataError, match="is not a saved vmp fit"):
            vmp.load(path)
    with pytest.raises(FileNotFoundError):
        vmp.load(path.with_name("other.vmp"))


def test_a_newer_file(path):
    rewrite(path, {"vmp.json": json.dumps({"format": "vmp", "version": 3})})
    with pytest.raises(vmp.DataError, match="version 3, which is newer.*Upgrade"):
        vmp.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled_or_imported(path):
    contents, trap = members(path), io.BytesIO()
    np.save(trap, np.array([Trap(path.with_name("sprung"))]), allow_pickle=True)
    named = contents["vmp.json"].replace(b'"class":"Normal"', b'"class":"this.s"')
    for change in ({"0.npy": trap.getvalue()}, {"vmp.json": named}):
        rewrite(path, contents | change)
        with pytest.raises(vmp.DataError, match="is damaged"):
            vmp.load(path)
    assert not path.with_name("sprung").exists() and "this" not in sys.modules


STALLED_SAVE = """
import sys, time, numpy as np, vmp
fit, write = vmp.load(sys.argv[1]), np.lib.format.write_array

def stall(member, array, **options):
    write(member, np.zeros(10**6), **options)
    print("writing", flush=True)
    time.sleep(60)

np.lib.format.write_array = stall
fit.save(sys.argv[1])
"""


def test_a_process_killed_while_saving_leaves_the_earlier_file_whole(path):
    before = path.read_bytes()
    with subprocess.Popen([sys.executable, "-c", STALLED_SAVE, path], stdout=subprocess.PIPE, text=True) as process:
        started = process.stdout.readline()
        process.kill()
    assert started == "writing\n" and process.returncode == -signal.SIGKILL
    assert max(file.stat().st_size for file in path.parent.iterdir()) > 10**6  # it died in the middle
    assert path.read_bytes() == before and vmp.load(path).elbo == unfinished(models.mixed).elbo


def test_a_failed_save_leaves_nothing_behind(path, monkeypatch):
    def full(*_, **__):
        raise OSError("no space left")

    before, fit = path.read_bytes(), unfinished(models.regression)
    with pytest.raises(vmp.ModelError, match="a value of the type object cannot"):
        fit.save(path, extra={"x": object()})
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="no space"):
        fit.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    unfinished(models.regression).save(str(link))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and "w" in vmp.load(path)
    with pytest.raises(OSError, match="not an ordinary file"):
        unfinished(models.regression).save(path.parent)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        unfinished(models.regression).save(path.parent / "nowhere" / "fit.vmp")


@pytest.mark.parametrize("model", [models.collapsed, models.state_space, models.mixed])
def test_a_run_resumed_from_its_checkpoint_goes_on_as_if_never_stopped(model, path):
    plain = {"tol": 0, "accelerate": False}
    quietly(graph_of(model), max_sweeps=3, callback=vmp.checkpoint(path, seconds=0), **plain)
    saved = vmp.load(path)
    whole = quietly(graph_of(model), max_sweeps=6, **plain)
    assert quietly(saved.graph, init=saved, max_sweeps=3, **plain).trace == approx(whole.trace[3:], rel=1e-10)
