"""Keras's utilities."""

from kerastorch.utils.randomness import set_random_seed

__all__ = ["set_random_seed"]
