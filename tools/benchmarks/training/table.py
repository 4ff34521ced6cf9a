"""Writes a race's results, and the machine that they come from, as Markdown."""

import statistics
from dataclasses import astuple
from importlib import metadata

from meshwright.train import health
from tools.benchmarks.training.race import Result
from tools.benchmarks.training.workload import Workload

_GIB = 2**30


def describe_machine(threads: int) -> str:
    installed = {package.name: package.version for package in metadata.distributions()}
    packages = [name for name in ("torch", "transformers", "deepspeed") if name in installed]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    return f"{health.describe_processor()}. Threads a rank: {threads}. {versions}."


def results_table(workload: Workload, results: list[Result]) -> str:
    finished = [result for result in results if not result.failure]
    peers = [result for result in finished if result.contender.kind == "peer"]
    best_peer = min((statistics.median(peer.seconds) for peer in peers), default=None)
    # The latest step that all have taken, on the same rows.
    last_step = min((len(result.losses) for result in finished if result.losses), default=1)

    lines = [
        _title(workload, results[0].contender.parallelism),
        "",
        "| Contender | Tokens/s, median | Range | Against the best peer | Peak memory of all ranks,"
        f" GiB | Loss, step 1 | Loss, step {last_step} | Timed steps |",
        "|---" + "|--:" * 7 + "|",
    ]
    for result in results:
        if result.failure:
            cells = [f"failed: {result.failure}", *[""] * 6]
        else:
            cells = _cells(result, workload.tokens_per_step, best_peer, last_step)
        lines.append(f"| {' | '.join([result.contender.label, *cells])} |")
    return "\n".join([*lines, *_idle_table(finished)])


def _title(workload: Workload, parallelism: str) -> str:
    model = workload.model
    if workload.heads:
        model += " with {}/{} heads".format(*workload.heads)
    rows, tokens = workload.rows_per_rank, f"x {workload.seq_len} tokens"
    work = f"ranks, each {rows} {tokens} a step"
    if parallelism != "data":
        count = workload.ranks * rows // workload.micro_rows
        work = (
            f"{parallelism}-parallel ranks, {count} micro-batches of {workload.micro_rows} {tokens}"
        )
    return f"### {model}, {workload.precision}: {workload.ranks} {work}"


def _idle_table(results: list[Result]) -> list[str]:
    """Medians over the timed steps."""
    rows = []
    for result in results:
        for stage, steps in enumerate(zip(*result.idle, strict=True)):
            shares = map(statistics.median, zip(*map(astuple, steps), strict=True))
            cells = [result.contender.label, str(stage), *(f"{share:.1%}" for share in shares)]
            rows.append(f"| {' | '.join(cells)} |")
    header = "| Pipeline | Stage | Idle | Predicted from its actions' times | With equal chunks |"
    return ["", header, "|---" + "|--:" * 4 + "|", *rows] if rows else []


def _cells(result: Result, tokens: int, best_peer: float | None, last_step: int) -> list[str]:
    median = statistics.median(result.seconds)
    speed = [
        _rate(tokens / median),
        f"{_rate(tokens / max(result.seconds))} to {_rate(tokens / min(result.seconds))}",
        f"{best_peer / median:.2f}x" if best_peer else "",
    ]
    training = ["", "", ""]
    if result.losses:
        training = [
            f"{result.peak_bytes / _GIB:.2f}",
            f"{result.losses[0]:.4f}",
            f"{result.losses[last_step - 1]:.4f}",
        ]
    return [*speed, *training, str(len(result.seconds))]


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{0 if tokens_per_second >= 100 else 1}f}"
