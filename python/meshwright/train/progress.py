"""What a checkpoint or a finished model records of its run, and which settings may continue it."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from meshwright.data import TrainState
from meshwright.errors import UnsupportedError
from meshwright.train.settings import TrainSettings

_FIXED = ("seed", "seq_len", "batch_size")
_SCHEDULE = "from here on, the rate follows the new schedule"
_AT_ONCE = "it applies from here on"
_ADJUSTABLE = {
    "steps": _SCHEDULE,
    "lr": _SCHEDULE,
    "clip_grad_norm": _AT_ONCE,
    "precision": _AT_ONCE,
    "initial_scale": "a loss scale that was saved takes its place",
}


@dataclass(frozen=True)
class Progress:
    """The layout is no part of it, since it changes nothing that a run learns."""

    settings: dict[str, Any]
    digests: dict[str, str]  # of the model and the data, which may move but not change
    state: TrainState

    @classmethod
    def at_start(cls, settings: TrainSettings, **digests: str) -> Self:
        values = asdict(settings) | asdict(settings.strategy)
        names = (*digests, *_FIXED, *_ADJUSTABLE)
        return cls({name: values[name] for name in names}, digests, TrainState())

    @classmethod
    def from_json(cls, value: Any, source: object) -> Self:
        try:
            return cls(
                dict(value["settings"]), dict(value["digests"]), TrainState(**value["state"])
            )
        except (KeyError, TypeError, ValueError):
            raise UnsupportedError(
                f"'{source}' was not written by meshwright train, or was changed since. "
                "Move it away, or give another output."
            ) from None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def step(self) -> int:
        return self.state.batches

    def check_continues(self, earlier: "Progress", source: object) -> None:
        """Refuses unless these settings describe the run that `earlier` is from."""
        differences = [
            f"{name} was {earlier.settings.get(name)}, and is {self.settings[name]} now"
            for name in _FIXED
            if earlier.settings.get(name) != self.settings[name]
        ]
        differences += [
            f"the {name} '{self.settings[name]}' has other contents than "
            f"'{earlier.settings.get(name)}' had"
            for name, digest in self.digests.items()
            if earlier.digests.get(name) != digest
        ]
        if differences:
            raise UnsupportedError(
                f"Cannot resume from '{source}': {'; '.join(differences)}. Use that run's "
                "settings, or give another output to start a new run."
            )
        if self.settings["steps"] < earlier.step:
            raise UnsupportedError(
                f"steps={self.settings['steps']} was asked, but '{source}' is from step "
                f"{earlier.step} already. Use {earlier.step} or more, or give another output."
            )

    def adjustments(self, earlier: "Progress") -> dict[str, str]:
        """For each setting that may change and has, a sentence on what that does."""
        return {
            name: f"{name} was {earlier.settings.get(name)}, and is {now} now: {effect}."
            for name, effect in _ADJUSTABLE.items()
            if earlier.settings.get(name) != (now := self.settings[name])
        }
