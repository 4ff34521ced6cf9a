"""Times a training step on one GPU beside stock transformers and its tuned forms, in Markdown.

    python -m tools.benchmarks.gpu_step --model 0.5b
    python -m tools.benchmarks.gpu_step --model tiny --device cpu --seq-len 32 --rows 2

The models have Qwen2.5's shapes and random weights. Every contender trains the same weights on the
same random tokens, with AdamW and clipping, in a process of its own. Activation memory is how far
one micro-batch rises above the weights, gradients and optimizer state. Total memory is the peak of
a whole step. Both count what torch has allocated, so they are zero on a CPU.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch.nn.utils import clip_grad_norm_
from transformers import PreTrainedModel, Qwen2Config, Qwen2ForCausalLM

import meshwright as mw
from tools.benchmarks.shapes import SHAPES, settings_of
from tools.benchmarks.training.workload import ADAMW, CLIP_GRAD_NORM, Batch

Step = Callable[[list[Batch]], float]
"""Trains on micro-batches and returns their loss, which waits for the GPU."""

_GIB = 2**30


def stock(model: PreTrainedModel, *, liger: bool = False, compiled: str | None = None) -> Step:
    """fp32 weights, bf16 autocast and torch's fused AdamW."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2(model=model)
    if compiled == "whole":
        model.forward = torch.compile(model.forward)
    elif compiled == "blocks":
        for block in model.model.layers:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(microbatches: list[Batch]) -> float:
        total = 0
        for batch in microbatches:
            with torch.autocast(model.device.type, torch.bfloat16):
                loss = model(**batch).loss / len(microbatches)
            loss.backward()
            total += loss.detach()
        clip_grad_norm_(model.parameters(), CLIP_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return step


def meshwright(model: PreTrainedModel, *, precision: str = "bf16", **settings: Any) -> Step:
    mw.launch()
    strategy = mw.Strategy(precision=precision, clip_grad_norm=CLIP_GRAD_NORM, **settings)
    engine = mw.initialize(model, mw.HybridAdam(model.parameters(), **ADAMW), strategy)
    return lambda microbatches: engine.train_step(microbatches).loss


PEERS = {
    "stock": stock,
    "compile": partial(stock, compiled="blocks"),
    "compile-whole": partial(stock, compiled="whole"),
    "liger": partial(stock, liger=True),
    "liger-compile": partial(stock, liger=True, compiled="blocks"),
}
CONTENDERS = PEERS | {
    "meshwright": meshwright,
    "meshwright-compile": partial(meshwright, compile=True),
    "meshwright-compile-no-masters": partial(meshwright, compile=True, master_weights=False),
    "meshwright-compile-fp8": partial(meshwright, compile=True, precision="fp8"),
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: list[float]  # for each number of micro-batches
    activation_bytes: int
    total_bytes: int
    losses: tuple[float, float]  # of the first step and the last


def measure(name: str, options: argparse.Namespace) -> Result:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the table alone
    torch.manual_seed(0)
    config = Qwen2Config(**settings_of(options.model))
    shape = max(3, *options.microbatches), options.rows, options.seq_len
    with torch.device(options.device):
        model = Qwen2ForCausalLM(config).train()
        batches = [
            {"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, shape)
        ]
    step = CONTENDERS[name](model)
    losses = [step(batches[:2]) for _ in range(2)]  # compiles, and allocates the optimizer's state

    rates = []
    for count in options.microbatches:
        seconds = []
        for _ in range(max(3, options.timed // count)):
            start = time.perf_counter()
            step(batches[:count])
            seconds.append(time.perf_counter() - start)
        rates.append(count * options.rows * options.seq_len / statistics.median(seconds))

    marks = []  # as each micro-batch starts: the memory held, and the peak since the mark before

    def mark(*_: object) -> None:
        marks.append((torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()))
        if options.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    model.register_forward_pre_hook(mark)
    last_loss = step(batches[:3])
    mark()
    held, peaks = zip(*marks, strict=True)
    return Result(rates, peaks[2] - held[1], max(peaks[1:]), (losses[0], last_loss))


def _cells(result: Result, peers: dict[str, Result]) -> list[str]:
    cells = []
    for column, rate in enumerate(result.tokens_per_second):
        rivals = {name: peer.tokens_per_second[column] for name, peer in peers.items()}
        bases = rivals.get("stock"), max(rivals.values(), default=None)
        cells += [f"{rate:,.0f}", *(f"{rate / base:.2f}x" if base else "" for base in bases)]
    cells += [f"{size / _GIB:.2f}" for size in (result.activation_bytes, result.total_bytes)]
    return [*cells, "{:.3f} to {:.3f}".format(*result.losses)]


def _print_heading(options: argparse.Namespace) -> None:
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"### {options.model}: micro-batches of {options.rows} x {options.seq_len} tokens\n")
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    columns = []
    for count in options.microbatches:
        columns += [f"Tokens/s, {count} a step", "Against stock", "Against the best peer above"]
    columns += ["Activations, GiB", "Total, GiB", "Loss"]
    print(f"| Contender | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|", flush=True)


def main(options: argparse.Namespace) -> int:
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    has_liger = options.device == "cuda" and find_spec("liger_kernel")
    names = [name for name in options.contenders if has_liger or "liger" not in name]
    # All processes do their imports at once. Each touches the GPU only in its turn.
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in names}
    wait([pool.submit(os.getpid) for pool in pools.values()])
    _print_heading(options)
    peers, failed = {}, False
    for name in dict.fromkeys(options.contenders):
        if name not in pools:
            print(f"| {name} | skipped: needs a GPU and liger-kernel |", flush=True)
            continue
        try:
            with pools[name] as pool:
                result = pool.submit(measure, name, options).result()
        except Exception as error:  # the others go on
            traceback.print_exc()
            cells, failed = [f"failed: {type(error).__name__}"], True
        else:
            cells = _cells(result, peers)
            if name in PEERS:
                peers[name] = result
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return int(failed)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", choices=SHAPES, default="0.5b")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    usual = [name for name in CONTENDERS if name != "compile-whole"]  # it takes minutes to compile
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    add("--rows", type=int, default=8, help="in a micro-batch")
    add("--seq-len", type=int, default=1024)
    add("--microbatches", nargs="+", type=int, default=[1, 16], help="in a step; a column each")
    add("--timed", type=int, default=10, help="micro-batches for each column, in 3 steps or more")
    options = parser.parse_args()
    if min(options.rows, options.seq_len - 1, *options.microbatches) < 1:
        parser.error("--rows and --microbatches must be 1 or more, and --seq-len 2")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the benchmark out, add --device cpu --model tiny")
    return options


if __name__ == "__main__":
    sys.exit(main(_parse()))
