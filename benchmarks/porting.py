"""Times fit on a Keras model, in Keras on torch and after kt.from_keras. Tables go to stdout, progress to stderr."""

import argparse
from contextlib import closing

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import Arena, Result, make_parser, print_setting, print_table, speedups, time_epochs
from benchmarks.workloads import WORKLOADS, Workload

KERAS = "keras-torch"


def time_fit(ported: bool, workload: Workload, options: argparse.Namespace) -> Result:
    contender = CONTENDERS[KERAS](workload, options.device)
    x, y = workload.data()
    x = contender.arrange(x)
    if not ported:
        return time_epochs(lambda tick: contender.fit(x, y, options.epochs, tick), workload.steps, options)

    import kerastorch as kt

    model = kt.from_keras(contender.model)

    def fit(tick):
        ticking = kt.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: tick())
        model.fit(x, y, workload.batch_size, options.epochs, verbose=0, callbacks=[ticking])

    return time_epochs(fit, workload.steps, options)


def main() -> None:
    parser = make_parser(__doc__, [KERAS], rounds=2)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=["convnet", "lstm"], help="what")
    options = parser.parse_args()
    with closing(Arena([KERAS], options)) as arena:
        for round_number in range(options.rounds):
            for workload in options.workloads:
                job = WORKLOADS[workload].scaled(options.scale)
                for row in (KERAS, "ported")[:: -1 if round_number % 2 else 1]:
                    arena.measure(row, workload, KERAS, time_fit, row == "ported", job, options)
    print_setting(options)
    times = arena.table(lambda result: result.seconds * 1e6)
    print_table("Microseconds a step after the first epoch", times, options.workloads, "{:,.0f}")
    print_table("Speed over that of Keras on torch", speedups(times, [KERAS]), options.workloads, "{:.2f}x")


if __name__ == "__main__":
    main()
