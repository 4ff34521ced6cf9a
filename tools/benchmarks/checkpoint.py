"""Times our checkpoints beside torch.distributed.checkpoint's, and prints a Markdown table.

Both save GPT-2's fp32 weights and Adam state, sharded over the ranks, and sync them to the disk.
torch gets DTensors, as FSDP2 has them, and its state dict ready made. The contenders take turns,
and a figure is the median over the turns, after one to warm up, of the slowest rank's time.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import GPT2Config, GPT2LMHeadModel

import meshwright as mw

Calls = dict[str, Callable[[Path], Any]]  # "background" returns a future; "save" and "load" do not


def ours(engine: mw.Engine) -> Calls:
    return {
        "background": lambda folder: engine.save_checkpoint(folder, wait=False),
        "save": engine.save_checkpoint,
        "load": engine.load_checkpoint,
    }


def torchs(state: dict[str, Any], tuned: bool, on_gpu: bool) -> Calls:
    """Tuned, it reuses its staging memory and its plans, and writes on two threads."""
    group = dist.new_group(backend="gloo")
    options = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=on_gpu,
    )
    stager = DefaultStager(options) if tuned else None
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True) if tuned else None

    def settings(folder: Path) -> dict[str, Any]:
        writer = dcp.FileSystemWriter(folder, thread_count=2 if tuned else 1)
        return {"storage_writer": writer, "planner": planner, "process_group": group}

    return {
        "background": lambda folder: dcp.async_save(state, async_stager=stager, **settings(folder)),
        "save": lambda folder: dcp.save(state, **settings(folder)),
        "load": lambda folder: dcp.load(state, checkpoint_id=folder, process_group=group),
    }


def sharded_state(engine: mw.Engine) -> dict[str, Any]:
    mesh = init_device_mesh(engine.device.type, (engine.dp_size,))

    def values(shape: torch.Size) -> torch.Tensor:
        part = distribute_tensor(torch.randn(shape), mesh, [Shard(0)], src_data_rank=None)
        return part.clone()  # or its storage would be the whole tensor's

    shapes = {share.name: share.shape for share in engine.shares.values()}
    return {
        "model": {name: values(shape) for name, shape in shapes.items()},
        "optimizer": {
            name: {"step": torch.ones(()), "exp_avg": values(shape), "exp_avg_sq": values(shape)}
            for name, shape in shapes.items()
        },
    }


def one_turn(calls: Calls, step: Callable[[], object], folder: Path) -> dict[str, float]:
    def timed(call: Callable[[], Any]) -> tuple[float, Any]:
        dist.barrier()
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result

    def step_beside_a_save() -> None:
        saving = calls["background"](folder / "beside")
        step()
        saving.result()

    def load_from_the_disk() -> float:
        for path in filter(Path.is_file, (folder / "plain").rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(lambda: calls["load"](folder / "plain"))[0]

    alone, _ = timed(step)
    stall, saving = timed(lambda: calls["background"](folder / "background"))
    writing, _ = timed(saving.result)
    return {
        "Stall": stall,
        "Background save, to its end": stall + writing,
        "Added to a step that runs beside it": timed(step_beside_a_save)[0] - alone,
        "Save": timed(lambda: calls["save"](folder / "plain"))[0],
        "Load, with nothing cached": load_from_the_disk(),
    }


def measure(rank: int, world_size: int, port: int, root: Path, options: argparse.Namespace) -> None:
    mw.launch(rank=rank, world_size=world_size, host="localhost", port=port, seed=0)
    config = GPT2Config(n_layer=1, n_embd=24) if options.tiny else GPT2Config()
    model = GPT2LMHeadModel(config)
    strategy = mw.Strategy(zero=options.zero, precision=options.precision)
    engine = mw.initialize(model, mw.HybridAdam(model.parameters()), strategy)
    tokens = torch.randint(config.vocab_size, (1, 8) if options.tiny else (2, 256))

    def step() -> float:
        return engine.train_step([{"input_ids": tokens, "labels": tokens}]).loss

    step()
    state, on_gpu = sharded_state(engine), engine.device.type == "cuda"
    contenders = {
        "Meshwright": ours(engine),
        "torch, defaults": torchs(state, tuned=False, on_gpu=on_gpu),
        "torch, tuned": torchs(state, tuned=True, on_gpu=on_gpu),
    }
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.turns + 1):
        for name, calls in contenders.items():
            for what, seconds in one_turn(calls, step, root / "turn").items():
                slowest = torch.tensor(seconds)
                dist.all_reduce(slowest, dist.ReduceOp.MAX)
                samples[what][name].append(float(slowest))
            if rank == 0:
                shutil.rmtree(root / "turn")
    if rank == 0:
        size = 12 * sum(share.shape.numel() for share in engine.shares.values())
        print(f"{size / 1e9:.2f} GB from {world_size} ranks on {engine.device.type}, ", end="")
        print(f"zero={options.zero}, {engine.precision}, torch {torch.__version__}.\n")
        print(f"| ms | {' | '.join(contenders)} | Speed-up on the better |\n|---|--:|--:|--:|--:|")
        for what, columns in samples.items():
            own, *others = (1000 * statistics.median(each[1:]) for each in columns.values())
            cells = " | ".join(f"{each:.0f}" for each in (own, *others))
            print(f"| {what} | {cells} | {min(others) / own:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--zero", type=int, default=2)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        mw.testing.spawn(measure, options.nproc, root=Path(root), options=options)


if __name__ == "__main__":
    main()
