from .errors import BmaError as BmaError
from . import datasets as datasets
from . import factories as factories
from .averaging.prediction import Prediction as Prediction
from .reporting.export import to_latex as to_latex
from .reporting.export import to_markdown as to_markdown
