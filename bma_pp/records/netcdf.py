"""One record in one netCDF-4 file, with its format's number and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import pandas as pd

from bma_pp.arrays import Array
from bma_pp.errors import BmaError
from bma_pp.files import PathLike, destination, replacing
from bma_pp.records.codec import Encoder, decode

FORMAT = 1

type Record = dict[str, Any]


def write(record: Record, path: PathLike, summary: pd.DataFrame | None = None) -> Path:
    """Write `record` whole or not at all, with a `summary` for other netCDF readers to show."""
    target, encoder = destination(path), Encoder()
    text = json.dumps(encoder.encode(record), separators=(",", ":"))
    pools = {"json": np.frombuffer(text.encode(), np.uint8), **encoder.pools()}
    # From version 1.8 on, HDF5 keeps checksums of its own structure.
    with replacing(target) as draft, h5netcdf.File(draft, "w", libver="v108") as file:
        file.attrs["bma_pp_format"] = FORMAT
        file.attrs["sha256"] = np.bytes_(_checksum(pools))
        group = file.create_group("record")
        for name, values in pools.items():
            group.dimensions[f"{name}_size"] = values.size
            group.create_variable(name, (f"{name}_size",), data=values)
        if summary is not None:
            _write_table(file.create_group("summary"), summary)
    return target


def read(path: PathLike) -> Record:
    """The record in a file that `write` made."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise BmaError(f"There is no file {source}. Check the path.")
    try:
        # h5netcdf would also follow the links between variables and dimensions, which HDF5
        # does not checksum.
        with h5py.File(source, "r") as file:
            _check_format(file.attrs.get("bma_pp_format"), source)
            group = file["record"]
            pools = {name: group[name][()] for name in group if not name.endswith("_size")}
            if _checksum(pools) != file.attrs["sha256"]:
                raise ValueError("its checksum does not match")
        return decode(json.loads(pools.pop("json").tobytes()), pools)
    except PermissionError as error:
        raise BmaError(f"Cannot read {source}: permission denied.") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise BmaError(
            f"{source} is damaged, or is not a file that bma_pp saved ({error}). Restore it "
            "from a copy, or compute and save the result again."
        ) from error


def _check_format(number: Any, source: Path) -> None:
    if number is None:
        raise BmaError(f"{source} was not saved by bma_pp. Open it with xarray or ArviZ instead.")
    if (found := np.asarray(number).item()) > FORMAT:
        raise BmaError(
            f"{source} has format {found}, from a newer bma_pp; this one reads up to format "
            f"{FORMAT}. Upgrade bma_pp to load it."
        )


def _checksum(pools: Mapping[str, Array]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(pools):
        digest.update(f"{name}:{pools[name].size}:".encode())
        digest.update(pools[name].data)
    return digest.hexdigest().encode()


def _write_table(group: h5netcdf.Group, table: pd.DataFrame) -> None:
    group.dimensions["name"] = len(table)
    labels = [str(label).replace("\0", "").encode(errors="replace") for label in table.index]
    group.create_variable("name", ("name",), h5py.string_dtype(), data=np.array(labels, object))
    for name, values in table.select_dtypes("number").items():
        group.create_variable(str(name), ("name",), data=values.to_numpy(float))
