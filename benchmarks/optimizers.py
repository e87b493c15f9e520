"""Times one update of each common optimizer beside torch.optim's, on a small and a middling network."""

import timeit

import torch

import kerastorch as kt
from benchmarks import networks
from benchmarks.harness import print_table

PEERS = {"SGD": {}, "RMSprop": {}, "Adam": {"fused": True}, "AdamW": {"fused": True}}


def main() -> None:
    for network, repeats in (("tabular", 200), ("mlp", 10)):
        table = {}
        for name, options in PEERS.items():
            parameters = list(getattr(networks, network)().parameters())
            grads = [torch.randn_like(parameter) for parameter in parameters]
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad
            ours, theirs = kt.optimizers.get(name), getattr(torch.optim, name)(parameters, **options)
            ours.build(parameters)
            calls = (lambda ours=ours, grads=grads: ours.apply(grads)), theirs.step
            rounds = [[timeit.timeit(call, number=repeats) / repeats * 1e6 for call in calls] for _ in range(10)]
            own, peer = map(min, zip(*rounds, strict=True))
            table[name] = {"kerastorch": own, "torch.optim": peer, "ratio": peer / own}
        title = f"Microseconds an update on {network} (torch's Adam and AdamW with fused=True)"
        print_table(title, table, ["kerastorch", "torch.optim", "ratio"], "{:,.1f}")


if __name__ == "__main__":
    main()
