"""The names that Keras code finds in `keras.models`."""

from kerastorch.loading import load_model
from kerastorch.model import Model
from kerastorch.porting import model_from_json
from kerastorch.saving import save_model

__all__ = ["Model", "load_model", "model_from_json", "save_model"]
