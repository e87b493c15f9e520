"""Plain operations in a graph: keras.ops, and the TensorFlow functions that tf.keras wrapped in layers."""

from kerastorch.porting.rules.operations import elementwise, reductions, shapes  # noqa: F401 (these register them)
from kerastorch.porting.rules.operations.dispatch import find, is_operation, name_of

__all__ = ["find", "is_operation", "name_of"]
