from .errors import BmaError as BmaError
from . import datasets as datasets
from . import factories as factories
from .averaging.prediction import Prediction as Prediction
