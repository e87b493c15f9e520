"""Keras's utilities."""

from kerastorch.utils.packing import pack_x_y_sample_weight, unpack_x_y_sample_weight
from kerastorch.utils.randomness import set_random_seed

__all__ = ["pack_x_y_sample_weight", "set_random_seed", "unpack_x_y_sample_weight"]
