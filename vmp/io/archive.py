"""The container: a ZIP archive of one JSON document and the arrays that it refers to."""

import errno
import json
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import DataError, ModelError
from .migrations import VERSION, migrated

_DOCUMENT = "vmp.json"
_NAME_AT = 30  # where a ZIP file gives its first member's name


class FileError(DataError):
    """A file is not one that this release can read."""


class NotSupplied(ModelError):
    """A file needs code of the user's own, which was not given or does not fit it."""


@contextmanager
def _replacing(path: Any) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(os.fsdecode(path)))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fsdecode(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {os.fsdecode(path)!r}: it exists, and is not an ordinary file.")
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Until its folder is on the disk, a power cut can undo a rename."""
    with suppress(PermissionError):  # Windows opens no folder, nor does POSIX one that may only be written to
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
                raise
        finally:
            os.close(descriptor)


def write(path: Any, document: dict[str, Any], arrays: list[np.ndarray]) -> None:
    text = json.dumps({"format": "vmp", "version": VERSION} | document, separators=(",", ":"), allow_nan=False)
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text, zipfile.ZIP_DEFLATED, compresslevel=1)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def opened(path: Any) -> Iterator[tuple[dict[str, Any], Callable[[int], np.ndarray]]]:
    """The document, and a function that reads an array by its number. A fault inside is damage, or the machine's."""
    name = repr(os.fsdecode(path))
    with open(path, "rb") as file, _open_archive(file, name) as archive:

        def array(number: int) -> np.ndarray:
            with archive.open(f"{number}.npy") as member:
                if _stated_bytes(member) > archive.getinfo(member.name).file_size:
                    raise ValueError("an array is shorter than its header says")
                member.seek(0)
                values = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # the checksum is tested only at the end
                    raise ValueError("an array is longer than its header says")
            return values

        try:
            document = json.loads(archive.read(_DOCUMENT))
            if document["format"] != "vmp":
                raise FileError(f"{name} is not a saved vmp fit.")
            if document["version"] > VERSION:
                raise FileError(
                    f"{name} has format version {document['version']}, which is newer than this release's "
                    f"{VERSION}. Upgrade vmp to read it."
                )
            yield migrated(document), array
        except Exception as error:
            if isinstance(error, FileError | NotSupplied) or _is_the_machines(error):
                raise
            raise FileError(f"{name} is damaged ({type(error).__name__}: {error}). Use another copy.") from error


def _stated_bytes(member: IO[bytes]) -> int:
    """What an array's header asks for, so that a damaged one is not taken for a lack of memory."""
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header(member)
    return math.prod(shape) * dtype.itemsize


def _is_the_machines(error: BaseException | None) -> bool:
    """Whether an error or its cause says nothing of the file: memory, the disk, a package or a warning filter."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # those come of bad offsets and bad streams
    if isinstance(error, MemoryError | ImportError | Warning):
        return True
    return error is not None and _is_the_machines(error.__cause__)


def _open_archive(file: IO[bytes], name: str) -> zipfile.ZipFile:
    start = file.read(_NAME_AT + len(_DOCUMENT))
    begins_as_ours = b"PK\3\4".startswith(start[:4]) and _DOCUMENT.encode().startswith(start[_NAME_AT:])
    try:
        archive = zipfile.ZipFile(file)
        if _DOCUMENT in archive.namelist():
            return archive
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        if _is_the_machines(error):
            raise
    if begins_as_ours:
        raise FileError(f"{name} is truncated or damaged: its table of contents is lost. Use another copy.")
    raise FileError(f"{name} is not a saved vmp fit. vmp.load reads only what fit.save wrote.")
