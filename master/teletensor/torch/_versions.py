"""Which releases of PyTorch the device is known to work with."""

from __future__ import annotations

import re

OLDEST, NEWEST = (2, 11), (2, 16)


def check(version: str) -> None:
    """The device uses private interfaces, and a change in one can crash the process."""
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise ImportError(
            f"teletensor.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
            f"and this is {version}; pip install 'teletensor[torch]' gets one that fits"
        )


def check_installed() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            "teletensor.torch needs PyTorch; pip install 'teletensor[torch]' gets it", name="torch"
        ) from None
    check(torch.__version__)
