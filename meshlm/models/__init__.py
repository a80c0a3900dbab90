"""Language models and encoder-decoders."""

from meshlm.models.bitransformer import Bitransformer
from meshlm.models.model import Model, Prediction
from meshlm.models.unitransformer import Unitransformer

__all__ = ["Bitransformer", "Model", "Prediction", "Unitransformer"]
