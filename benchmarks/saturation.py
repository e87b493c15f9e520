"""What LayerSaturation adds to an epoch of `convnet`. Run it as `python -m benchmarks.saturation`."""

from dataclasses import replace

import kerastorch as kt
from benchmarks.callbacks import compare
from benchmarks.workloads import WORKLOADS

if __name__ == "__main__":
    # The sample cap is for a whole epoch, so short epochs are the harder case.
    for batches in (10, 50):
        measured = {"LayerSaturation()": {"callbacks": [kt.callbacks.LayerSaturation()]}}
        compare(replace(WORKLOADS["convnet"], full_batches=batches), measured, epochs=50 // batches, rounds=5)
