"""Parameters sharded over two processes, as FSDP leaves them, train as whole ones do."""

import os
import subprocess
import sys


def compare(rank, store):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    import kerastorch as kt

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    shapes = {"kernel": (5, 3), "bias": (1,)}
    start, *steps = ([torch.randn(shape) for shape in shapes.values()] for _ in range(7))

    def shard(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)

    def make(name, options, place):
        whole = {key: torch.nn.Parameter(value.clone()) for key, value in zip(shapes, start, strict=True)}
        if name == "TorchOptimizer":
            optimizer = kt.optimizers.wrap(torch.optim.Adam(whole.values(), 0.01), **options)
        else:
            optimizer = getattr(kt.optimizers, name)(0.01, **options)
        optimizer.build(whole)
        if place is shard:
            optimizer.build({key: torch.nn.Parameter(shard(value.detach())) for key, value in whole.items()})
        return optimizer

    shared = {"weight_decay": 0.1, "use_ema": True, "gradient_accumulation_steps": 2}
    for at, name in enumerate(name for name in kt.optimizers.__all__ if name[0].isupper() and name != "Optimizer"):
        options = shared | {("global_clipnorm", "clipnorm", "clipvalue")[at % 3]: 0.5}
        whole, sharded = make(name, options, None), make(name, options, shard)
        for step, grads in enumerate(steps):
            whole.apply(grads)
            sharded.apply([shard(grad) for grad in grads])
            if step == 2:  # The state moves between the two in both directions.
                states = [
                    torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, each.state_dict())
                    for each in (whole, sharded)
                ]
                whole.load_state_dict(states[1])
                sharded.load_state_dict(states[0])
                sharded.match_layout()
        whole.finalize()
        sharded.finalize()
        gathered = [weight.full_tensor() for weight in sharded.parameters]
        torch.testing.assert_close(gathered, whole.parameters, msg=lambda text, name=name: f"{name}: {text}")
    dist.destroy_process_group()


def test_every_optimizer_gives_the_unsharded_weights(tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store")]
    processes = [
        subprocess.Popen([*command, str(rank)], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in range(2)
    ]
    try:
        assert [process.wait(100) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    compare(int(sys.argv[2]), sys.argv[1])
    os._exit(0)  # A gloo thread that still holds the last collective would abort while Python shuts down.
