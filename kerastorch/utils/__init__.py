"""Keras's utilities."""

from kerastorch.utils.encoding import pad_sequences, to_categorical
from kerastorch.utils.image_folders import image_dataset_from_directory
from kerastorch.utils.packing import pack_x_y_sample_weight, unpack_x_y_sample_weight
from kerastorch.utils.py_dataset import PyDataset
from kerastorch.utils.randomness import set_random_seed
from kerastorch.utils.timeseries import timeseries_dataset_from_array

Sequence = PyDataset  # Its name in Keras 2, which Keras 3 keeps.

__all__ = [
    "PyDataset",
    "Sequence",
    "image_dataset_from_directory",
    "pack_x_y_sample_weight",
    "pad_sequences",
    "set_random_seed",
    "timeseries_dataset_from_array",
    "to_categorical",
    "unpack_x_y_sample_weight",
]
