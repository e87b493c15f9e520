"""Keras's training interface for any PyTorch module."""

from kerastorch import utils

__all__ = ["utils"]
