"""The package works once installed. These checks build wheels, so they run only when named, as in .ci/run."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import vmp
from tests.pages import ROOT, python_blocks


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that nothing stale or ignored is built."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"), dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", repository, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = (path for path in ROOT.glob("vmp/**/*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in sources}
    assert "vmp/py.typed" in packed
    assert wheel.name.split("-")[1] == vmp.__version__


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_example_runs_outside_the_checkout(source, wheel, repository, tmp_path):
    site = tmp_path / "site"
    pip("install", wheel if source == "wheel" else f"git+{repository.as_uri()}", "--target", site)
    code = python_blocks(ROOT / "README.md")[0] + "\nprint(vmp.__file__)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines()[-1] == str(site / "vmp" / "__init__.py")
