"""TCP addresses as people write them."""

import re
from typing import NamedTuple

from teletensor_protocol.limits import DEFAULT_PORT

_PATTERN = re.compile(r"(?:tcp://)?(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+|\*))(?::([0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Address":
        match = _PATTERN.fullmatch(text.strip())
        if match is None or int(match[3] or 0) > 65535:
            raise ValueError(f"{text!r} is not an address like host, host:port or tcp://host:port")
        if re.fullmatch(r"[1-9][0-9]{0,4}", match[2] or "") and not match[3]:
            raise ValueError(
                f"{text.strip()!r} is a port, not an address; give each port its host, as in "
                f"host:{match[2]}"
            )
        return Address(match[1] or match[2], int(match[3] or DEFAULT_PORT))

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if self.is_ipv6 else self.host}:{self.port}"
