"""Times a step of a model that is too large for one GPU, beside the peers, and prints Markdown.

    python -m tools.benchmarks.offload
    python -m tools.benchmarks.offload --largest
    python -m tools.benchmarks.offload --device cpu --model tiny --seq-len 32 --rows 2

Each contender has a process of its own, computes in bf16 with recomputation, keeps fp32 masters and
AdamW's state, clips, and takes one micro-batch a step. Weights are random. `--largest` searches for
the most layers that Meshwright can train at the model's width.
"""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
import tyro
from transformers import LlamaForCausalLM

import meshwright as mw
from meshwright.train.ranks import rank_environments
from tools.benchmarks.shapes import llama_config
from tools.benchmarks.training.workload import ADAMW, CLIP_GRAD_NORM, Batch

Step = Callable[[Batch], float]


@dataclass(frozen=True)
class Options:
    model: str = "6b"
    layers: int | None = None
    device: Literal["cuda", "cpu"] = "cuda"
    contenders: tuple[str, ...] = ("deepspeed", "fsdp2", "meshwright-cpu", "meshwright-auto")
    rows: int = 4
    seq_len: int = 1024
    steps: int = 3
    """Timed steps, after two that are not."""

    largest: bool = False


def _stock_model(options: Options) -> LlamaForCausalLM:
    with torch.device(options.device):
        model = LlamaForCausalLM(llama_config(options.model, options.layers)).train()
    model.gradient_checkpointing_enable()
    dist.init_process_group(dist.get_default_backend_for_device(options.device))
    return model


def deepspeed(options: Options) -> Step:
    """ZeRO-Offload: stage 2, with the optimizer on the host."""
    os.environ["DS_ACCELERATOR"] = options.device
    import deepspeed as library

    model = _stock_model(options)
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
    engine, *_ = library.initialize(
        model=model,
        model_parameters=model.parameters(),
        config={
            "train_micro_batch_size_per_gpu": options.rows,
            "gradient_clipping": CLIP_GRAD_NORM,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
            "zero_optimization": {"stage": 2, "overlap_comm": options.device == "cuda", **offload},
        },
    )

    def step(batch: Batch) -> float:
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def fsdp2(options: Options) -> Step:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    model = _stock_model(options)
    for module in (*model.model.layers, model):
        fully_shard(
            module,
            mesh=dist.device_mesh.init_device_mesh(options.device, (1,)),
            mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=CPUOffloadPolicy(pin_memory=options.device == "cuda"),
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(batch: Batch) -> float:
        loss = model(**batch).loss
        loss.backward()
        # With one rank the local tensors are whole, and their norm needs no collective.
        gradients = [each.grad.to_local() for each in model.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, (CLIP_GRAD_NORM / (norm + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def meshwright(options: Options, placement: str) -> Step:
    mw.launch()
    with mw.lazy_init():
        model = LlamaForCausalLM(llama_config(options.model, options.layers)).train()
    settings = {"precision": "bf16", "recompute": True, "clip_grad_norm": CLIP_GRAD_NORM}
    strategy = mw.Strategy(zero=3, placement=placement, **settings)
    engine = mw.initialize(model, mw.HybridAdam(model.parameters(), **ADAMW), strategy)
    return lambda batch: engine.train_step([batch]).loss


PEERS = {"deepspeed": deepspeed, "fsdp2": fsdp2}
CONTENDERS = PEERS | {
    f"meshwright-{placement}": partial(meshwright, placement=placement)
    for placement in ("cpu", "auto")
}


def _measure(name: str, options: Options, environment: dict[str, str]) -> tuple[float, int, float]:
    """Tokens a second, the GPU's peak and the last loss. Steps are timed together, because each
    one's update may run into the next."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the table alone
    os.environ.update(environment)
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this process ends
    torch.manual_seed(0)
    step = CONTENDERS[name](options)
    shape, vocabulary = (options.rows, options.seq_len), llama_config(options.model).vocab_size
    ids = torch.randint(vocabulary, shape, device=options.device)
    ends = []
    for _ in range(2 + options.steps):
        loss = step({"input_ids": ids, "labels": ids})
        ends.append(time.perf_counter())
    rate = options.steps * ids.numel() / (ends[-1] - ends[1])
    return rate, torch.cuda.max_memory_allocated(), loss


def _try(name: str, options: Options) -> tuple[float, int, float] | None:
    context = multiprocessing.get_context("spawn")
    with rank_environments(1) as (environment,), ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_measure, name, options, environment).result()
        except Exception:  # the others go on
            traceback.print_exc()
            return None


def _race(options: Options) -> int:
    print(
        "| Contender | Tokens/s | Against the best peer | GPU, GiB | Loss |\n|---"
        + "|--:" * 4
        + "|"
    )
    best, failed = 0.0, False
    for name in options.contenders:
        if (result := _try(name, options)) is None:
            print(f"| {name} | failed |", flush=True)
            failed |= name not in PEERS  # DeepSpeed may be missing, or fail to build its optimizer
            continue
        rate, peak, loss = result
        best = max(best, rate) if name in PEERS else best
        ratio = f"{rate / best:.2f}x" if best and name not in PEERS else ""
        print(f"| {name} | {rate:,.0f} | {ratio} | {peak / 2**30:.1f} | {loss:.3f} |", flush=True)
    return int(failed)


def _find_largest(options: Options) -> int:
    """Bisects up to four times the model's layers, to within a twentieth."""
    layers = llama_config(options.model, options.layers).num_hidden_layers
    fits, fails = 0, 4 * layers
    print("| Layers | Parameters | Trains |\n|--:|--:|---|")
    while fails - fits > max(1, fits // 20):
        trial = (fits + fails) // 2
        works = _try("meshwright-auto", replace(options, layers=trial, steps=1)) is not None
        with torch.device("meta"):
            size = LlamaForCausalLM(llama_config(options.model, trial)).num_parameters()
        print(f"| {trial} | {size / 1e9:.2f}B | {'yes' if works else 'no'} |", flush=True)
        fits, fails = (trial, fails) if works else (fits, trial)
    return int(not fits)


if __name__ == "__main__":
    given = tyro.cli(Options, description=__doc__)
    if given.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.exit(_find_largest(given) if given.largest else _race(given))
