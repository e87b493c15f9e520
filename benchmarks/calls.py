"""Times the calls other than a plain fit, on the tabular network."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from benchmarks.contenders import CONTENDERS, PYTORCH_PEERS, SLOW_TO_COMPILE, Tick
from benchmarks.harness import (
    Arena,
    Result,
    environment,
    make_parser,
    print_setting,
    print_table,
    speedups,
    time_epochs,
)
from benchmarks.workloads import WORKLOADS

# Each call, with the method that a contender needs to take part.
CALLS = {
    "loader": "fit_loader",
    "evaluate": "evaluate",
    "predict": "predict",
    "one-row": "predict",
    "train_on_batch": "train_on_batch",
    "script": "fit",
}
WORKLOAD = WORKLOADS["tabular"].scaled(2)  # 32,768 rows
SCRIPT = """
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
workload = WORKLOADS["tabular"].scaled({scale} / 4)
CONTENDERS[{name!r}](workload, {device!r}).fit(*workload.data(), 5, lambda: None)
"""


def time_call(name: str, call: str, options: argparse.Namespace) -> Result:
    if call == "script":
        script = SCRIPT.format(name=name, device=options.device, scale=options.scale)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], env=os.environ | environment(name, options.device), check=True)
        return Result(time.perf_counter() - start, 0, 0)
    workload = WORKLOAD.scaled(options.scale)
    contender: Any = CONTENDERS[name](workload, options.device)
    x, y = workload.data()
    if call == "loader":
        loader = contender.loader(x, y, shuffle=True)
        return time_epochs(lambda tick: contender.fit_loader(loader, options.epochs, tick), workload.steps, options)
    function, repeats = {
        "evaluate": (lambda: contender.evaluate(x, y), 1),
        "predict": (lambda: contender.predict(x), 1),
        "one-row": (lambda: contender.predict(x[:1]), 200),
        "train_on_batch": (lambda: contender.train_on_batch(x[:32], y[:32]), 200),
    }[call]
    return time_epochs(lambda tick: _repeat(function, repeats, 4 * options.epochs, tick), repeats, options)


def _repeat(function: Callable[[], Any], repeats: int, epochs: int, tick: Tick) -> None:
    for _ in range(epochs):
        for _ in range(repeats):
            function()
        tick()


def main() -> None:
    peers = [name for name in PYTORCH_PEERS if name not in SLOW_TO_COMPILE]
    parser = make_parser(__doc__, ["kerastorch", *peers], rounds=2)
    parser.add_argument("--calls", nargs="+", choices=list(CALLS), default=list(CALLS), help="what")
    options = parser.parse_args()
    calls = options.calls

    with closing(Arena(options.contenders, options)) as arena:
        for round_number in range(options.rounds):
            order = -1 if round_number % 2 else 1
            for call in calls:
                for name in list(arena.servers)[::order]:
                    if hasattr(CONTENDERS[name], CALLS[call]):
                        arena.measure(name, call, name, time_call, name, call, options)

    print_setting(options)
    times = arena.table(lambda result: result.seconds * 1e6)
    rows = WORKLOAD.scaled(options.scale).steps * WORKLOAD.batch_size
    title = (
        f"Microseconds for: a step of fit on a user's DataLoader; evaluate and predict on {rows:,} rows; predict on "
        f"one row; train_on_batch; a script that imports, builds and fits {rows // 8:,} rows for 5 epochs"
    )
    print_table(title, times, calls, "{:,.0f}")
    print_table("Speed over the fastest PyTorch peer's", speedups(times), calls, "{:.2f}x")


if __name__ == "__main__":
    main()
