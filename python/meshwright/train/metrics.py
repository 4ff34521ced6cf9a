"""metrics.jsonl, which has each step once however often its run is killed."""

import json
from pathlib import Path

from meshwright.files import sync
from meshwright.train.events import StepMetrics


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, metrics: StepMetrics) -> None:
        with self.path.open("a") as file:
            print(metrics.to_json(), file=file)

    def make_durable(self) -> None:
        """Comes before a save, so that no checkpoint is ahead of the file after a power cut."""
        sync(self.path)
        sync(self.path.parent)

    def rewind(self, step: int) -> int:
        """Cuts off the steps after `step` and a torn last line. Returns how many steps remain."""
        with self.path.open("a+b") as file:
            file.seek(0)
            kept, steps, ends_line = 0, 0, True
            for line in file:
                number = _step_of(line)
                is_whole = line.endswith(b"\n")
                if not is_whole if number is None else number > step:
                    break
                kept, steps, ends_line = kept + len(line), steps + (number is not None), is_whole
            file.truncate(kept)
            file.write(b"" if ends_line else b"\n")
        return steps


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None
