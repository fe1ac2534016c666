"""What xarray looks for under NumPy's `lib`."""

from teletensor.array_api.lib import stride_tricks as stride_tricks
