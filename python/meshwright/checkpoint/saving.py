"""All ranks write their shards, and then the first publishes them."""

import json
import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.checkpoint import folders
from meshwright.checkpoint.manifest import INDEX, Manifest
from meshwright.checkpoint.shards import BLOCK, Part, write_shards
from meshwright.checkpoint.together import together
from meshwright.comm import Transport
from meshwright.files import write_durably


@dataclass(frozen=True)
class Save:
    """One rank's contribution. `notes` and `extra` are JSON."""

    folder: Path
    parts: Mapping[str, Part]
    notes: Mapping[str, Mapping[str, Any]]  # by topic and key; the first rank to have a key wins
    extra: Any
    run: str
    keep: int | None


def failing_to_save(folder: Path) -> str:
    return f"Could not save a checkpoint in {folder}"


def write_checkpoint(save: Save, host: Transport) -> None:
    """Every rank calls it, and returns once the checkpoint is on disk, or raises."""
    failing, is_first = failing_to_save(save.folder), host.rank == 0

    def stage() -> str | None:
        return stack.enter_context(folders.staging(save.folder)).name if is_first else None

    def write() -> dict[str, Any]:
        if not shards.is_dir():
            raise OSError("this rank does not see the first rank's folder, and all must share it")
        written = write_shards(shards, host.rank, save.parts)
        return written | {"notes": save.notes, "extra": zlib.crc32(json.dumps(save.extra).encode())}

    def publish() -> None:
        if is_first:
            _publish(save, shards, reports)
            stack.close()
            if save.keep is not None:
                folders.prune(save.folder.parent, save.run, save.keep)

    with ExitStack() as stack:
        shards = save.folder / together(host, failing, stage)[0]
        reports = together(host, failing, write)
        together(host, failing, publish)
    if is_first and len({report["extra"] for report in reports}) > 1:
        warnings.warn(
            f"The ranks passed different values as extra, and {save.folder} has only the first "
            "rank's. Gather what each rank needs into one value, which all pass.",
            stacklevel=2,
        )


def merge_notes(each_ranks: Sequence[Mapping[str, Mapping[str, Any]]]) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for notes in each_ranks:
        for topic, entries in notes.items():
            for key, value in entries.items():
                merged.setdefault(topic, {}).setdefault(key, value)
            merged.setdefault(topic, {})
    return merged


def _publish(save: Save, shards: Path, reports: Sequence[Mapping[str, Any]]) -> None:
    files = {name: facts for report in reports for name, facts in report["files"].items()}
    index = {
        "block": BLOCK,
        "crc32": {name: facts["crc32"] for name, facts in files.items()},
        "tensors": _merge_tensors([report["tensors"] for report in reports]),
        "notes": merge_notes([report["notes"] for report in reports]),
    }
    text = json.dumps(index, separators=(",", ":")).encode()
    write_durably(shards / INDEX, text)
    manifest = Manifest(
        shards=shards.name,
        sizes={INDEX: len(text)} | {name: facts["size"] for name, facts in files.items()},
        index_crc32=zlib.crc32(text),
        saved_ns=folders.next_time(save.folder.parent),
        run=save.run,
        expendable_as=None if save.keep is None else save.folder.name,
        extra=save.extra,
    )
    manifest.check_sizes(save.folder)
    folders.publish(save.folder, manifest)


def _merge_tensors(each_ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for tensors in each_ranks:
        for name, facts in tensors.items():
            whole = merged.setdefault(name, facts | {"pieces": []})
            if whole["dtype"] == facts["dtype"]:
                whole["pieces"] += facts["pieces"]
    for name, whole in merged.items():
        if sum(math.prod(sizes) for *_, sizes in whole["pieces"]) != math.prod(whole["shape"]):
            raise ValueError(
                f"the ranks' pieces of {name} do not make up one tensor. Was the optimizer's "
                "state changed on some ranks only?"
            )
    return merged
