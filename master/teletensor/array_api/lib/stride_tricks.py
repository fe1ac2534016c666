"""What xarray looks for under NumPy's `lib.stride_tricks`."""

from teletensor.array_api._windows import sliding_window_view as sliding_window_view
