"""Keras's training interface for any PyTorch module."""

from kerastorch import optimizers, utils

__all__ = ["optimizers", "utils"]
