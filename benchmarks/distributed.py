"""Two single-thread processes on loopback, against one process and against a hand-written DDP loop."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import kerastorch as kt
from benchmarks import networks
from benchmarks.workloads import WORKLOADS, Workload

EPOCHS = 3  # The first is not counted.


def build(workload: Workload) -> nn.Module:
    return getattr(networks, workload.network)()


def time_fit(model: kt.Model, workload: Workload) -> list[float]:
    ticks: list[float] = []
    tick = kt.callbacks.LambdaCallback(on_epoch_end=lambda *_: ticks.append(time.perf_counter()))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*workload.data(), batch_size=workload.batch_size, epochs=EPOCHS, callbacks=[tick], verbose=0)
    return ticks


def time_ddp(workload: Workload) -> list[float]:
    module = nn.parallel.DistributedDataParallel(build(workload))
    optimizer = torch.optim.Adam(module.parameters())
    dataset = TensorDataset(*map(torch.from_numpy, workload.data()))
    sampler: DistributedSampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, workload.batch_size // dist.get_world_size(), sampler=sampler)
    ticks = []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        sums = torch.zeros(2)
        for x, y in loader:
            optimizer.zero_grad()
            logits = module(x)
            loss = nn.functional.cross_entropy(logits, y)
            loss.backward()
            optimizer.step()
            sums += torch.stack([loss.detach() * len(y), (logits.argmax(1) == y).sum()])
        dist.all_reduce(sums)
        ticks.append(time.perf_counter())
    return ticks


def work(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    # A model that is made before the processes join stays a model of one process.
    alone = {name: kt.Model(build(WORKLOADS[name]), "cpu") for name in options.workloads}
    dist.init_process_group("gloo", Path(store).as_uri(), rank=rank, world_size=2)
    if not rank:
        print(
            "| us a step | one process | two | DDP loop | two against one | two against DDP |\n|---" + "|--:" * 5 + "|"
        )
    for name in options.workloads:
        workload = WORKLOADS[name].scaled(options.scale)
        rounds = []
        for _ in range(options.rounds):
            runs = [[0.0, 1.0] if rank else time_fit(alone[name], workload)]
            runs += [time_fit(kt.Model(build(workload), "cpu"), workload), time_ddp(workload)]
            rounds.append([statistics.mean(b - a for a, b in pairwise(ticks)) / workload.steps for ticks in runs])
        one, two, ddp = (min(column) * 1e6 for column in zip(*rounds, strict=True))
        if not rank:
            print(f"| {name} | {one:,.0f} | {two:,.0f} | {ddp:,.0f} | {one / two:.2f}x | {ddp / two:.2f}x |")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=list(WORKLOADS), default=["tabular", "mlp", "convnet"])
    parser.add_argument("-r", "--rounds", type=int, default=2, help="interleaved rounds; the best counts")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(work, (parser.parse_args(), f"{scratch}/store"), nprocs=2)
