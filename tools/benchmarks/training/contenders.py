"""Meshwright and its peers, each set up as its documentation says, behind one `TrainStep`.

In bf16, all of them compute in bf16 and keep fp32 weights and optimizer state.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import meshwright as mw
from meshwright.strategy import Schedule
from tools.benchmarks.training.limit import products_alone
from tools.benchmarks.training.torch_pipeline import torch_pipeline
from tools.benchmarks.training.transformers_tp import transformers_tp
from tools.benchmarks.training.workload import (
    ADAMW,
    CLIP_GRAD_NORM,
    Batch,
    Reply,
    TrainStep,
    Workload,
)

Parallelism = Literal["data", "pipeline", "tensor"]


@dataclass(frozen=True)
class Contender:
    label: str
    kind: Literal["ours", "peer", "reference"]
    """Ratios are taken against the best "peer": a library as it is shipped."""

    set_up: Callable[[Workload], TrainStep]
    """Called once on each rank, in torchrun's environment."""

    environment: Mapping[str, str] = field(default_factory=dict)
    parallelism: Parallelism = "data"
    """Contenders race only against those of their own kind."""

    needs: str | None = None
    """A package that Meshwright does not depend on."""


def meshwright(workload: Workload, *, across: str | None = None, **layout: Any) -> TrainStep:
    """`across` names the field of `Strategy` that takes all ranks. By default they are dp."""
    mw.launch()
    model = workload.load_model()
    layout |= {across: workload.ranks} if across else {}
    strategy = mw.Strategy(precision=workload.precision, clip_grad_norm=CLIP_GRAD_NORM, **layout)
    engine = mw.initialize(model, mw.HybridAdam(model.parameters(), **ADAMW), strategy)

    def step(batch: Batch) -> Reply:
        result = engine.train_step(workload.microbatches(batch) if across else [batch])
        return Reply(result.loss, engine.timeline)

    return step


def ddp(workload: Workload, *, shard_optimizer: bool = False, compiled: bool = False) -> TrainStep:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = workload.load_model().to(workload.join())
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if shard_optimizer:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, fused=True, **ADAMW
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    model = torch.compile(model) if compiled else model
    return _torch_step(model, optimizer, workload, autocast=workload.precision == "bf16")


def fsdp2(workload: Workload, *, reshard_after_forward: bool | None = None) -> TrainStep:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    workload.join()
    model = workload.load_model()
    shard = partial(
        fully_shard,
        mesh=dist.device_mesh.init_device_mesh(workload.device_type, (workload.ranks,)),
        mp_policy=MixedPrecisionPolicy(param_dtype=workload.dtype),
        reshard_after_forward=reshard_after_forward,
    )
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            shard(module)
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    return _torch_step(model, optimizer, workload, autocast=False)


def deepspeed(workload: Workload, *, stage: int) -> TrainStep:
    os.environ["DS_ACCELERATOR"] = workload.device_type
    import deepspeed as library

    workload.join()
    model = workload.load_model()
    # DeepSpeed's default bucket of 5e8 elements is meant for billions of parameters, and is slower
    # and larger than this one. Stage 3's sizes are those of transformers' integration.
    zero = {"stage": stage, "reduce_bucket_size": 10**7}
    if stage == 3:
        hidden = model.config.hidden_size
        zero["stage3_prefetch_bucket_size"] = int(0.9 * hidden * hidden)
        zero["stage3_param_persistence_threshold"] = 10 * hidden
    engine, *_ = library.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True, **ADAMW),
        config={
            "train_micro_batch_size_per_gpu": workload.rows_per_rank,
            "gradient_clipping": CLIP_GRAD_NORM,
            "bf16": {"enabled": workload.precision == "bf16"},
            "zero_optimization": zero,
        },
    )

    def step(batch: Batch) -> float:
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def _torch_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, workload: Workload, *, autocast: bool
) -> TrainStep:
    def step(batch: Batch) -> float:
        with torch.autocast(workload.device_type, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        clip_grad_norm_(model.parameters(), CLIP_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


# glibc keeps freed memory, in huge pages, so that activations cause no page faults.
_TUNED_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=64000000000"
    ":glibc.malloc.hugetlb=1:glibc.malloc.arena_max=1"
}

CONTENDERS = {
    "meshwright": Contender("Meshwright, zero 1", "ours", partial(meshwright, zero=1)),
    "meshwright-zero2": Contender("Meshwright, zero 2", "ours", partial(meshwright, zero=2)),
    "meshwright-zero3": Contender("Meshwright, zero 3", "ours", partial(meshwright, zero=3)),
    "ddp": Contender("DDP + fused AdamW", "peer", ddp),
    "ddp-zero": Contender(
        "DDP + ZeroRedundancyOptimizer", "peer", partial(ddp, shard_optimizer=True)
    ),
    "fsdp2": Contender("FSDP2", "peer", fsdp2),
    "fsdp2-no-reshard": Contender(
        "FSDP2, weights kept for backward", "peer", partial(fsdp2, reshard_after_forward=False)
    ),
    "deepspeed": Contender(
        "DeepSpeed ZeRO-2", "peer", partial(deepspeed, stage=2), needs="deepspeed"
    ),
    "deepspeed-zero3": Contender(
        "DeepSpeed ZeRO-3", "peer", partial(deepspeed, stage=3), needs="deepspeed"
    ),
    "ddp-tuned": Contender(
        "Hand-tuned: DDP + malloc tuning + torch.compile",
        "reference",
        partial(ddp, compiled=True),
        _TUNED_MALLOC,
    ),
    "limit": Contender("Limit: the linear layers' products alone", "reference", products_alone),
    **{
        f"meshwright-{schedule}": Contender(
            f"Meshwright, {schedule}",
            "ours",
            partial(meshwright, across="pp", schedule=schedule),
            parallelism="pipeline",
        )
        for schedule in get_args(Schedule)
    },
    "torch-1f1b": Contender(
        "torch's pipelining, 1F1B",
        "peer",
        partial(torch_pipeline, zero_bubble=False),
        parallelism="pipeline",
    ),
    "torch-zero-bubble": Contender(
        "torch's pipelining, zero-bubble V",
        "peer",
        partial(torch_pipeline, zero_bubble=True),
        parallelism="pipeline",
    ),
    "meshwright-tp": Contender(
        "Meshwright, tp", "ours", partial(meshwright, across="tp"), parallelism="tensor"
    ),
    "transformers-tp": Contender(
        "transformers' tensor parallelism",
        "peer",
        transformers_tp,
        parallelism="tensor",
        needs="accelerate",
    ),
}
