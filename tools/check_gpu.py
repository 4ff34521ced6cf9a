"""Tests and benchmarks a wheel on a GPU machine, within a time limit and with no network.

    python tools/check_gpu.py --output results               # all but the offloading parts
    python tools/check_gpu.py --output results kernels 2-ranks

Every wheel in --wheels is first installed into a temporary folder. The tests then run side by side,
and the benchmarks one at a time. A part that fails or runs out of time does not stop the others.
The output folder gets a log for each part, and summary.md. Only the standard library is needed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
SANITIZER = "compute-sanitizer"
ON_REQUEST = "offload-6b", "largest-model"  # each needs a whole run's time
SET_UP_SECONDS = 90
GRACE_SECONDS = 5  # between the interrupt, which lets pytest report, and the kill

# Fails unless both extensions load, and says which copy of the package is being tested.
DESCRIBE = """
import sys, torch, transformers, meshwright._cpu, meshwright._cuda
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{gpu}, Python {sys.version.split()[0]}, torch {torch.__version__}, "
      f"transformers {transformers.__version__}, {meshwright._cuda.__file__}")
"""


@dataclass(frozen=True)
class Stage:
    """Parts that run at the same time."""

    parts: dict[str, list[str]]
    weight: int  # its share of the time that is left when it starts
    prints_table: bool = False


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seconds: float
    lines: list[str]  # of its log


def plan(device: str) -> list[Stage]:
    def sanitize(tool: str, *selection: str) -> list[str]:
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=meshwright"]
        tests = ["tests/cuda/test_agreement.py", "-m", "cuda", *selection]
        # Without torch's cache each tensor is an allocation of its own, with bounds to check.
        uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        return [*uncached, SANITIZER, *options, *PYTEST, *tests]

    def benchmark(part: str, weight: int, module: str, *arguments: str) -> Stage:
        command = [sys.executable, "-m", f"tools.benchmarks.{module}", "--device", device]
        return Stage({part: [*command, *arguments]}, weight, prints_table=True)

    def training(model: str) -> list[str]:
        tiny = ["--model", "tiny", "--seq-len", "32", "--rows", "2"]
        return ["--model", model] if device == "cuda" else tiny

    small = [] if device == "cuda" else ["--tiny"]
    on_card = "not gloo and not shm"  # those back ends run on CPUs
    tests = {
        "kernels": [*PYTEST, "-m", "unit and cuda"],
        "1-rank": [*PYTEST, "-m", "unit and not cuda", "-k", f"1ranks and {on_card}"],
        "2-ranks": [*PYTEST, "-m", "dist_2gpu", "-k", on_card],
        "4-ranks": [*PYTEST, "-m", "dist_4gpu", "-k", on_card],
        "memcheck": sanitize("memcheck"),
        "racecheck": sanitize("racecheck", "-k", "loss or sum_squares or lamb_measure"),
    }
    # They run side by side, each with its own ranks and references on the CPU.
    modest = ["env", "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1"]
    return [
        Stage({part: [*modest, *command] for part, command in tests.items()}, weight=7),
        benchmark("update-bandwidth", 1, "update", *small),
        benchmark("kernel-bandwidth", 1, "kernels", *small),
        benchmark("train-0.5b", 6, "gpu_step", *training("0.5b")),
        benchmark("train-1.5b", 7, "gpu_step", *training("1.5b")),
        benchmark("offload-6b", 20, "offload", *training("6b")),
        benchmark("largest-model", 20, "offload", "--largest", *training("6b")),
    ]


@contextmanager
def started(command: list[str], log: Path) -> Iterator[subprocess.Popen]:
    """Runs `command` in a process group of its own, and leaves none of that group behind."""
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(parts: dict[str, list[str]], output: Path, seconds: float) -> dict[str, Outcome]:
    """Runs the parts side by side, for `seconds` at most."""
    outcomes, running, interrupted, start = {}, {}, set(), time.monotonic()
    with ExitStack() as stack:
        for name, command in parts.items():
            if SANITIZER in command and not shutil.which(SANITIZER):
                outcomes[name] = Outcome("skipped", 0, [f"{SANITIZER} is not on the PATH"])
            else:
                running[name] = stack.enter_context(started(command, output / f"{name}.log"))
        while running:
            time.sleep(0.1)
            elapsed = time.monotonic() - start
            for name, process in list(running.items()):
                if process.poll() is not None or elapsed > seconds:
                    verdict = {0: "passed", None: "OUT OF TIME"}.get(process.returncode, "FAILED")
                    verdict = "OUT OF TIME" if name in interrupted else verdict
                    lines = (output / f"{name}.log").read_text(errors="replace").splitlines()
                    outcomes[name] = Outcome(verdict, elapsed, lines)
                    print(f"{name}: {verdict}", file=sys.stderr)
                    del running[name]
                elif elapsed > seconds - GRACE_SECONDS and name not in interrupted:
                    os.killpg(process.pid, signal.SIGINT)
                    interrupted.add(name)
    return {name: outcomes[name] for name in parts}


def install(wheels: Path, folder: str, output: Path) -> dict[str, Outcome]:
    """With no wheels, the package that is already installed is tested."""
    outcomes = {}
    if files := sorted(map(str, wheels.resolve().glob("*.whl"))):
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
        outcomes = run({"install": [*pip, "--target", folder, *files]}, output, SET_UP_SECONDS)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    return outcomes | run({"import": [sys.executable, "-c", DESCRIBE]}, output, SET_UP_SECONDS)


def _table_lines(log: list[str]) -> Iterator[str]:
    """The Markdown tables in a log, without the warnings between their rows."""
    rows = [line for line in log if line.startswith("|")]
    for row, following in pairwise([*rows, ""]):
        yield f"\n{row}" if following.startswith("|--") else row


def summarize(outcomes: dict[str, Outcome], with_tables: set[str]) -> str:
    tables, rows = [], ["| Part | Result | Seconds | Last line |", "|---|---|--:|---|"]
    for name, outcome in outcomes.items():
        last = next((line for line in reversed(outcome.lines) if line.strip()), "").strip("= ")
        if name in with_tables:
            tables += [f"## {name}", *_table_lines(outcome.lines), ""]
            last = "" if last[:1] == "|" else last
        rows.append(f"| {name} | {outcome.verdict} | {outcome.seconds:.0f} | {last[:200]} |")
    return "\n".join([*tables, *rows, ""])


def main(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONUNBUFFERED"] = "1"
    if options.device == "cuda":
        os.environ["MESHWRIGHT_REQUIRE_CUDA"] = "1"
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    stages = [stage for stage in plan(options.device) if stage.parts.keys() & options.parts]
    with_tables = {name for stage in stages if stage.prints_table for name in stage.parts}
    summary = options.output / "summary.md"

    with tempfile.TemporaryDirectory() as folder:
        outcomes = install(options.wheels, folder, options.output)
        for number, stage in enumerate(stages):
            summary.write_text(summarize(outcomes, with_tables))  # in case this run is cut short
            share = stage.weight / sum(later.weight for later in stages[number:])
            parts = {name: stage.parts[name] for name in stage.parts if name in options.parts}
            outcomes |= run(parts, options.output, share * (deadline - time.monotonic()))
    summary.write_text(summarize(outcomes, with_tables))
    print(summary.read_text(), end="")
    return int(any(outcome.verdict not in ("passed", "skipped") for outcome in outcomes.values()))


def _parse() -> argparse.Namespace:
    known = [name for stage in plan("cuda") for name in stage.parts]
    usual = [name for name in known if name not in ON_REQUEST]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", default=usual, help=f"any of {', '.join(known)}")
    add("--output", type=Path, required=True, help="the folder for the logs and the summary")
    add("--wheels", type=Path, default=ROOT / "dist", help="a folder; default: dist")
    add("--seconds", type=float, default=570, help="the limit for the whole run; default: 570")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses on tiny shapes")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"no part is named {', '.join(sorted(unknown))}. Use: {', '.join(known)}")
    return options


if __name__ == "__main__":
    sys.exit(main(_parse()))
