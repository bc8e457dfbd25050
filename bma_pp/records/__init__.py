"""Records, which are nested plain data, and the netCDF file that holds one without pickle."""

from bma_pp.records.netcdf import FORMAT, Record, read, write

__all__ = ["FORMAT", "Record", "read", "write"]
