"""Fills a model's folder so that an interrupted save leaves no half-written file in it."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.files import sync

INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_STAGING = ".saving-"


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` if all goes well. Other files there stay."""
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
        staging = Path(name)
        mode = _ordinary_mode(staging)
        yield staging
        files = [path for path in staging.rglob("*") if path.is_file()]
        for path in files:
            path.chmod(mode)  # safetensors makes files that only their owner can read
            sync(path)
        _move(staging, folder, sorted(str(path.relative_to(staging)) for path in files))


def _move(staging: Path, folder: Path, names: list[str]) -> None:
    weights = set(filter(_WEIGHTS.fullmatch, names))
    # The index goes first and comes last, so that it never lists a mix of old and new shards.
    if INDEX in weights and any((folder / name).exists() for name in weights - {INDEX}):
        (folder / INDEX).unlink(missing_ok=True)
        sync(folder)
    for name in sorted(names, key=lambda name: name == INDEX):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    # Earlier weights that were split otherwise would be loaded in place of the new ones.
    for path in folder.iterdir():
        if weights and _WEIGHTS.fullmatch(path.name) and path.name not in weights:
            path.unlink()
    for each in {folder, folder.parent, *((folder / name).parent for name in names)}:
        sync(each)


def _ordinary_mode(folder: Path) -> int:
    """What the umask gives a new file. It cannot be read without changing it for all threads."""
    probe = folder / "probe"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode
