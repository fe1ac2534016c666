"""How a group of requests beyond ops and transfers joins a session."""

import abc
from typing import Any

from teletensor_protocol import messages as m


class Service(abc.ABC):
    """Its methods run on the serving thread, one at a time, in the session's order."""

    requests: Any  # The message type, or the union of them, that it answers.

    @abc.abstractmethod
    def serve(self, request: Any) -> m.Result:
        """What it raises becomes the command's failure. A RefusedError keeps its kind and words."""

    def written(self, request: Any) -> tuple[int, ...]:
        """The storages that are spoiled if `request` fails."""
        return ()

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """The session has ended."""
