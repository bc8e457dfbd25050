"""Bayesian model averaging for PyMC.

The public names are listed in ``__init__.pyi`` and are imported on first use.
"""

import lazy_loader

__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# These need scikit-learn, so `help` and `import *` must not reach for them.
__all__ = [name for name in _names if name not in ("BmaClassifier", "BmaRegressor")]


def __dir__() -> list[str]:
    return __all__
