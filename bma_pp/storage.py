"""Saving results to one netCDF file, and loading them."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from bma_pp import records
from bma_pp.errors import BmaError
from bma_pp.files import PathLike, destination
from bma_pp.views.curve import curve_of
from bma_pp.views.kinds import kind_of
from bma_pp.views.sensitivity import sweep_of

_MODULES = {
    "Comparison": "bma_pp.comparison.result",
    "Regression": "bma_pp.regression.result",
    "Evidence": "bma_pp.fitting.evidence",
    "Sensitivity": "bma_pp.comparison.sensitivity",
    "RegressionSensitivity": "bma_pp.regression.sensitivity",
    "Scores": "bma_pp.averaging.scoring",
}


def save(result: Any, path: PathLike) -> Path:
    """Write a result to one netCDF file, which holds no pickle and no code.

    The file appears whole or not at all. It holds the data that the result was fitted to.

    Parameters
    ----------
    result
        A `Comparison`, `Regression` or `Evidence`, or a sensitivity or `Scores` made from one.
    path
        The file, which is replaced if it exists. Missing folders are made.

    Returns
    -------
    pathlib.Path
        The file written.

    Examples
    --------
    >>> import bma_pp as bma, tempfile
    >>> fit = bma.regress("stackloss ~ .", bma.datasets.load("stackloss"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     loaded = bma.load(bma.save(fit, f"{folder}/fit.nc"))
    >>> loaded.summary().equals(fit.summary())
    True
    """
    kind = kind_of(result, "save", *_MODULES)
    target = destination(path)
    if kind == "Comparison":
        # These need the models, so they are stored for the loaded result's plots and report.
        for view in (curve_of, sweep_of):
            with suppress(BmaError):
                view(result)
    summary = result.summary() if kind in ("Comparison", "Regression", "Scores") else None
    return records.write({"kind": kind, "result": result.to_record()}, target, summary)


def load(path: PathLike, models: Any = None, data: Any = None) -> Any:
    """Read a result that `save` wrote.

    It summarises, plots and reports as it did. A `Regression` also predicts.

    Parameters
    ----------
    path
        The file.
    models
        What was given to `compare` or `evidence`, so that the result can predict and draw again.
        Models that differ from those fitted are refused.
    data
        The factories' data. A table is in the file already.

    Returns
    -------
    object
        A result of the type that was saved.

    Examples
    --------
    >>> import bma_pp as bma, tempfile
    >>> nile = bma.datasets.load("nile")
    >>> models = {f"degree {d}": bma.factories.polynomial(d, "year", "volume") for d in (1, 2)}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = bma.save(bma.compare(models, nile, progress=False), f"{folder}/nile.nc")
    ...     loaded = bma.load(path, models)
    >>> len(loaded.predict(nile.head(2)).summary())
    2
    """
    record = records.read(path)
    if (kind := record.get("kind")) not in _MODULES:
        raise BmaError(f"{path} holds no result. If it is from a checkpoint, rerun compare().")
    result = getattr(import_module(_MODULES[kind]), kind).from_record(record["result"])
    if models is None and data is None:
        return result
    if not hasattr(result, "attach"):
        raise BmaError(f"{path} holds a {kind}, which is complete. Pass no models or data.")
    if models is None:
        raise BmaError("The data is of no use without the models. Pass models= too.")
    return result.attach(models, data)
