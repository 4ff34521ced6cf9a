"""What of an engine goes into a checkpoint, and the order in which it comes back."""

import secrets
from collections import defaultdict
from concurrent.futures import wait
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.checkpoint import background, folders, generators, models, optimizers
from meshwright.checkpoint.background import Saving, Snapshot
from meshwright.checkpoint.manifest import refuse
from meshwright.checkpoint.optimizers import OptimizerState
from meshwright.checkpoint.reading import Checkpoint, Source
from meshwright.checkpoint.saving import Save, failing_to_save, write_checkpoint
from meshwright.checkpoint.together import together
from meshwright.checkpoint.values import decode, encode
from meshwright.engine.assembly import Blueprint, Parts
from meshwright.engine.lockstep import Lockstep
from meshwright.engine.state import is_at_home, publish_loaded, restore_optimizer
from meshwright.engine.update import Update
from meshwright.errors import UnsupportedError
from meshwright.optim import LossScale

_OPTIMIZER = "optimizer/"  # an elementwise state is saved as optimizer/<parameter>/<key>


class Checkpoints:
    def __init__(self, blueprint: Blueprint, lockstep: Lockstep) -> None:
        self._model, self._scheduler = blueprint.model, blueprint.lr_scheduler
        self._grid, self._lockstep = blueprint.grid, lockstep
        self._run = secrets.token_hex(8)
        self._snapshot = Snapshot(self._grid.device, blueprint.strategy.offload_dir)
        self._saving: Saving | None = None

    def save(
        self, parts: Parts, folder: Path, waits: bool, extra: Any, keep: int | None
    ) -> Saving | None:
        host, saves = self._grid.world_host, []
        if waits:
            background.wait_for_all_saves()
        elif self._saving is not None:
            wait([self._saving])  # it is reading the snapshot

        def prepare() -> list[Any]:
            background.raise_unreported()
            parts.parameters.check_unchanged()
            _check_request(parts.update, keep)
            if host.rank == 0:
                folders.check_replaceable(folder)
            save = self._describe(parts, folder.absolute(), extra, keep)
            saves.append(save if waits else replace(save, parts=self._snapshot.take(save.parts)))
            return [str(folder), bool(waits)]

        requests = together(host, failing_to_save(folder), prepare)
        if other := next((each for each in requests if each != requests[0]), None):
            raise UnsupportedError(
                "All ranks write one checkpoint together, but they passed different values as "
                f"folder and wait: {requests[0]} and {other}. Pass the same on every rank."
            )
        if waits:
            write_checkpoint(saves[0], host)
            return None
        self._saving = background.write_in_background(saves[0], self._grid.mesh.world, host)
        return self._saving

    def load(self, parts: Parts, folder: Path) -> Any:
        host, opened = self._grid.world_host, []
        background.wait_for_all_saves()

        def check() -> str:
            background.raise_unreported()
            opened.append(checkpoint := _Contents(folder))
            refuse(folder, self._mismatches(parts, checkpoint))
            checkpoint.verify(host.rank, host.size)
            return checkpoint.manifest.shards

        if len(set(together(host, f"Could not load the checkpoint in {folder}", check))) > 1:
            raise UnsupportedError(
                f"The ranks found different checkpoints, this one in {folder}. Pass the same "
                "folder on every rank, on a file system that they share."
            )
        checkpoint, runs = opened[0], parts.parameters.runs()
        failing = f"The engine has only a part of the checkpoint in {folder}, and must load again"
        together(host, failing, lambda: self._restore(parts, runs, checkpoint))
        publish_loaded(parts)
        self._run = checkpoint.manifest.run
        return decode(checkpoint.manifest.extra)

    def _describe(self, parts: Parts, folder: Path, extra: Any, keep: int | None) -> Save:
        grid, parameters = self._grid, parts.parameters
        runs, is_first = models.runs_to_write(parameters, grid), grid.world.rank == 0
        tensors, unusual = models.describe(self._model, parameters, runs, is_first)
        notes = {
            "buffers": unusual,
            "ties": models.ties(parameters),
            "extra_state": models.describe_extra_state(self._model, is_at_home(parts, grid)),
            "generators": {str(grid.world.rank): generators.describe(grid)},
            "streams_drawn": {str(grid.world.rank): self._lockstep.streams_drawn},
        }
        if (update := parts.update) is not None:
            optimizer = update.optimizer.optimizer
            elementwise, notes["optimizer_state"] = optimizers.describe(optimizer, parameters, runs)
            for parameter, state in elementwise.items():
                for key, run in state.items():
                    name = f"{_OPTIMIZER}{parameters.shares[parameter].name}/{key}"
                    tensors[name] = models.part_of(parameters, parameter, run)
            if is_first:
                notes["training"] = self._describe_training(parts, update)
        return Save(folder, tensors, notes, encode(extra, "extra"), self._run, keep)

    def _describe_training(self, parts: Parts, update: Update) -> dict[str, Any]:
        optimizer, scheduler = update.optimizer.optimizer, self._scheduler
        groups = optimizers.named_groups(optimizer, parts.parameters)
        return {
            "optimizer": optimizers.kind_of(optimizer),
            "groups": encode(groups, "optimizer.param_groups"),
            "steps": update.optimizer._steps,
            "loss_scale": update.loss_scale and asdict(update.loss_scale),
            "scheduler": _kind_of_scheduler(scheduler),
            "scheduler_state": encode(scheduler and scheduler.state_dict(), "lr_scheduler's state"),
        }

    def _mismatches(self, parts: Parts, saved: "_Contents") -> list[str]:
        """A frozen engine takes the model from any checkpoint."""
        parameters, notes = parts.parameters, saved.notes
        found = models.mismatches(
            self._model, parameters, saved.model, notes["ties"], notes["extra_state"]
        )
        if found or parts.update is None:
            return found
        optimizer = parts.update.optimizer.optimizer
        kinds = {
            "optimizer": optimizers.kind_of(optimizer),
            "scheduler": _kind_of_scheduler(self._scheduler),
        }
        found = [
            f"the {what} is {saved.training.get(what) or 'missing'} there and "
            f"{kind or 'missing'} here"
            for what, kind in kinds.items()
            if saved.training.get(what) != kind
        ]
        return found or optimizers.mismatches(optimizer, parameters, saved.optimizer)

    @torch.no_grad()
    def _restore(self, parts: Parts, runs: dict[Tensor, Tensor], saved: "_Contents") -> None:
        notes, training, grid = saved.notes, saved.training, self._grid
        models.restore(self._model, parts.parameters, runs, saved.model, notes["extra_state"])
        if (update := parts.update) is not None:
            update.gradients.clear()
            if self._scheduler is not None:
                self._scheduler.load_state_dict(decode(training["scheduler_state"]))
            restore_optimizer(update, parts.parameters, runs, saved.optimizer)
            update.optimizer._steps = training["steps"]
            if update.loss_scale is not None and training["loss_scale"] is not None:
                update.loss_scale = LossScale(**training["loss_scale"])
        drawn = notes["streams_drawn"]
        self._lockstep.streams_drawn = drawn.get(str(grid.world.rank), drawn["0"])
        generators.restore(list(notes["generators"].values()), grid)


class _Contents(Checkpoint):
    """A checkpoint's tensors and notes, sorted into the model's and the optimizer's."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.training = self.notes.get("training", {})
        self.model: dict[str, Source] = decode(self.notes["buffers"])
        elementwise: defaultdict[str, dict[str, Source]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            if name.startswith(_OPTIMIZER):
                parameter, _, key = name.removeprefix(_OPTIMIZER).rpartition("/")
                elementwise[parameter][key] = tensor
            else:
                self.model[name] = tensor
        small = decode(self.notes.get("optimizer_state", {}))
        self.optimizer = OptimizerState(decode(self.training.get("groups", [])), elementwise, small)


def _check_request(update: Update | None, keep: int | None) -> None:
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep counts this checkpoint too, so it is 1 or more, not {keep!r}.")
    if update and update.gradients.used_segments() and not update.gradients.were_cleared():
        raise UnsupportedError(
            "There are gradients that no step has used, and a checkpoint does not hold gradients. "
            "Save after engine.step(), or drop them first with engine.zero_grad()."
        )


def _kind_of_scheduler(scheduler: object) -> str | None:
    if scheduler is None:
        return None
    inner = [str(_kind_of_scheduler(each)) for each in getattr(scheduler, "_schedulers", ())]
    return type(scheduler).__name__ + (f"({', '.join(inner)})" if inner else "")
