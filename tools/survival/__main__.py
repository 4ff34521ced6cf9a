"""Kills `meshwright train` with SIGKILL at random moments, restarts it each time, and checks that
its weights and metrics end as an undisturbed run's do, bit for bit.

    python -m tools.survival --kills 50
    python -m tools.survival --kills 10 --nproc 4 --tp 2 --zero 3

Flags that are not listed here go to `meshwright train`.
"""

import argparse
import secrets
import tempfile
from functools import partial
from pathlib import Path

from tools.survival.kills import Ordeal


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill-seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--fresh", action="store_true", help="import torch anew in each process")
    options, flags = parser.parse_known_args()
    say = partial(print, flush=True)
    say(f"--kill-seed {options.kill_seed}")
    with tempfile.TemporaryDirectory(prefix="meshwright-survival-") as folder:
        Ordeal(Path(folder), options.kills, flags, options.kill_seed, options.fresh).run(say)
    say(f"After {options.kills} kills, the weights and metrics equal an undisturbed run's.")


if __name__ == "__main__":
    main()
