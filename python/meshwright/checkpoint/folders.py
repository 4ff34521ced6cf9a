"""Finds, replaces and deletes checkpoints, so that a kill leaves each of them whole or absent.

Whoever changes a checkpoint's folder first locks a marker file in it. A marker that nobody has
locked was left by a process that died, and so were the shards there that no manifest names.
"""

import errno
import fcntl
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshwright.checkpoint.manifest import (
    MANIFEST,
    SHARDS,
    CheckpointError,
    Manifest,
    NewerFormatError,
    read_manifest,
)
from meshwright.files import make_folders, sync, write_durably

MARKER = ".meshwright-saving"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def find_all(root: str | os.PathLike[str]) -> list[Path]:
    """The whole checkpoints among the folders in `root`, newest first.

    It warns of one whose manifest is damaged or whose files have the wrong size. Checksums of
    tensors are left to loading.
    """
    found = {}
    for folder in _folders_with(MANIFEST, Path(root)):
        try:
            manifest = read_manifest(folder)
            manifest.check_sizes(folder)
            found[folder] = manifest.saved_ns
        except NewerFormatError:
            raise
        except CheckpointError as error:
            warnings.warn(f"Passing over {folder}. {error}", stacklevel=2)
    return sorted(found, key=found.__getitem__, reverse=True)


def latest(root: str | os.PathLike[str]) -> Path | None:
    """The first of `find_all(root)`. None if there is none, or no such folder."""
    return next(iter(find_all(root)), None)


def check_replaceable(folder: Path) -> None:
    if (folder / MANIFEST).is_file():
        try:
            read_manifest(folder)
        except NewerFormatError:
            raise
        except CheckpointError:
            pass  # ours, and of no more use
    elif folder.exists():
        names = sorted(os.listdir(folder)) if folder.is_dir() else [folder.name]
        if foreign := [name for name in names if name != MARKER and not SHARDS.fullmatch(name)]:
            raise CheckpointError(
                f"Cannot save a checkpoint in {folder}, since something else is there "
                f"({foreign[0]}). Name a new or empty folder, or an earlier checkpoint."
            )


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A new folder for shards within `folder`. It goes again unless it is `publish`ed."""
    check_replaceable(folder)
    for other in _folders_with(MARKER, folder.parent):
        with suppress(OSError), _changing(other, needs_lock=True):
            pass
    make_folders(folder)
    with _changing(folder):
        _drop_unnamed_shards(folder)
        shards = folder / f"shards-{secrets.token_hex(8)}"
        shards.mkdir()
        yield shards


def publish(folder: Path, manifest: Manifest) -> None:
    """Makes the shards, whose files are on disk, the folder's checkpoint."""
    draft = folder / manifest.shards / MANIFEST
    write_durably(draft, manifest.to_bytes())
    sync(draft.parent)
    sync(folder)
    draft.replace(folder / MANIFEST)
    sync(folder)


def next_time(root: Path) -> int:
    """Now, unless a checkpoint in `root` comes from a host whose clock was ahead."""
    return max([time.time_ns(), *(each.saved_ns + 1 for each in _manifests(root).values())])


def prune(root: Path, run: str, keep: int) -> None:
    """Of the checkpoints that `run` saved in `root` with `keep`, deletes all but the newest."""
    own = {
        folder: manifest.saved_ns
        for folder, manifest in _manifests(root).items()
        if manifest.run == run and manifest.expendable_as == folder.name
    }
    for folder in sorted(own, key=own.__getitem__)[:-keep]:
        try:
            if not folder.is_symlink():
                with _changing(folder):
                    (folder / MANIFEST).unlink()
                    sync(folder)
        except OSError as error:
            warnings.warn(f"Could not delete the old checkpoint {folder}: {error}", stacklevel=2)


@contextmanager
def _changing(folder: Path, needs_lock: bool = False) -> Iterator[None]:
    """Keeps other processes out of `folder`, and at the end removes what is left over in it."""
    with (folder / MARKER).open("ab") as marker:
        try:
            fcntl.lockf(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(marker.fileno()).st_nlink == 0:
                raise BlockingIOError  # its last holder has just removed it
        except OSError as error:
            if needs_lock or error.errno not in _NO_LOCKS:
                raise OSError(errno.EBUSY, f"Another job is saving in {folder}") from error
        try:
            yield
        finally:
            _drop_unnamed_shards(folder)
            (folder / MARKER).unlink(missing_ok=True)
            with suppress(OSError):  # it goes only if it is empty
                folder.rmdir()


def _drop_unnamed_shards(folder: Path) -> None:
    with suppress(CheckpointError, OSError):  # then there is no telling which are needed
        names = os.listdir(folder)
        needed = read_manifest(folder).shards if MANIFEST in names else None
        for name in filter(SHARDS.fullmatch, names):
            if name != needed:
                shutil.rmtree(folder / name, ignore_errors=True)


def _manifests(root: Path) -> dict[Path, Manifest]:
    found = {}
    for folder in _folders_with(MANIFEST, root):
        with suppress(CheckpointError, OSError):
            found[folder] = read_manifest(folder)
    return found


def _folders_with(name: str, root: Path) -> list[Path]:
    folders = sorted(root.iterdir()) if root.is_dir() else []
    return [folder for folder in folders if os.path.isfile(folder / name)]
