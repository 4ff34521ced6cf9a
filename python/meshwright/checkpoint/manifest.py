"""The one small file that makes a folder a checkpoint. Renaming it into place publishes a save."""

import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from meshwright.checkpoint.values import decode
from meshwright.errors import UnsupportedError

VERSION = 1
MANIFEST = "meshwright-checkpoint.json"
INDEX = "index.json"
SHARDS = re.compile(r"shards-[0-9a-f]{16}")
_MISMATCHES_SHOWN = 5


class CheckpointError(UnsupportedError):
    """A checkpoint or a file that is missing, partial, damaged, newer, or of another model."""


class NewerFormatError(CheckpointError):
    """It may well be whole, so it is neither passed over nor replaced."""


@dataclass(frozen=True)
class Manifest:
    shards: str  # the folder beside it that has everything else
    sizes: dict[str, int]  # of the files in there
    index_crc32: int
    saved_ns: int  # the time, but later than that of the checkpoints beside it
    run: str  # stays the same through saving and loading
    expendable_as: str | None  # the folder's name, if it was saved with `keep`
    extra: Any

    def to_bytes(self) -> bytes:
        return _sealed(asdict(self))

    def check_sizes(self, folder: Path) -> None:
        for name, size in self.sizes.items():
            path = folder / self.shards / name
            if not path.is_file():
                raise damaged(path, "is missing")
            if (found := path.stat().st_size) != size:
                raise damaged(path, f"has {found} bytes, where {size} were written")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        reason = f"it has no {MANIFEST}, which a save writes last"
        raise CheckpointError(
            f"{folder} is no checkpoint: {reason if folder.is_dir() else 'it is not a folder'}. "
            "mw.checkpoint.latest(root) finds the newest whole one in a folder of checkpoints, "
            "and load_model reads a single file."
        )
    data = path.read_bytes()
    try:
        document = json.loads(data)
        version, content = int(document["version"]), document.get("checkpoint")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise damaged(path, "cannot be parsed") from error
    if version > VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, which is newer than this Meshwright's "
            f"({VERSION}). Upgrade Meshwright."
        )
    if data != _sealed(content):
        raise damaged(path, "does not match its checksum")
    manifest = Manifest(**content)
    if not SHARDS.fullmatch(manifest.shards) or any("/" in name for name in manifest.sizes):
        raise damaged(path, "names files outside its folder")
    return manifest


def read_extra(folder: str | os.PathLike[str]) -> Any:
    """The `extra` that a checkpoint was saved with. It reads only the manifest."""
    return decode(read_manifest(Path(folder)).extra)


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is damaged: {path} {problem}. Copy it again, or load an earlier one."
    )


def refuse(path: Path, mismatches: Sequence[str]) -> None:
    """Raises if there are any."""
    if mismatches:
        rest = len(mismatches) - _MISMATCHES_SHOWN
        raise CheckpointError(
            f"{path} does not fit this engine: {'; '.join(mismatches[:_MISMATCHES_SHOWN])}"
            f"{f'; and {rest} more' if rest > 0 else ''}. Build the model, the optimizer and the "
            "scheduler as they were when it was saved. The layout may differ."
        )


def _sealed(content: Any) -> bytes:
    checksum = zlib.crc32(json.dumps(content).encode())
    document = {"version": VERSION, "crc32": checksum, "checkpoint": content}
    return json.dumps(document, indent=1).encode() + b"\n"
