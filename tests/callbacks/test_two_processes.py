import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.callbacks.helpers import events, scalars
from tests.callbacks.two_processes import train


def test_two_processes_log_and_stop_as_one_does(tmp_path):
    train(alone := tmp_path / "alone", "auto")
    launch = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [
        sys.executable,
        *launch.split(),
        "--local-addr=127.0.0.1",
        "-m",
        "tests.callbacks.two_processes",
        tmp_path,
    ]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command,
        cwd=root,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Epoch") == 6 and "no graph" not in done.stderr
    for folder in (tmp_path / "auto", tmp_path / "fsdp"):
        assert sorted(os.listdir(folder)) == sorted(os.listdir(alone))
        found = np.load(folder / "result.npz")
        for key, expected in np.load(alone / "result.npz").items():
            np.testing.assert_allclose(found[key], expected, rtol=1e-4, err_msg=key)
        assert len(scalars(folder / "train")["epoch_loss"]) == 3 and events(folder / "train").Graph().node
