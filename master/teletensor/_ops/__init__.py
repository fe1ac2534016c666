"""The public functions, by family. Each module's `Methods` gives Tensor the same functions."""

from teletensor._core import outputs as _outputs  # noqa: F401 (it routes calls with `out=`)
