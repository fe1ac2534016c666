"""Lets the writers of a name go one at a time, in the order in which they came.

Claims alone keep versions right. Turns only save writers from undoing each other's work, and a slow
one from never finishing. So a turn can simply lapse when its writer falls silent.
"""

import time

_WAITING_SECONDS = 1.0  # A writer that waits asks again far more often.


class Turns:
    def __init__(self) -> None:
        self._queues: dict[
            str, dict[bytes, float]
        ] = {}  # When each lapses. The first has its turn.

    def ask(self, name: str, id: bytes, seconds: float) -> int:
        """Returns how many are ahead."""
        now, queue = time.monotonic(), self._queues.setdefault(name, {})
        for other in [each for each, end in queue.items() if end < now and each != id]:
            del queue[other]
        queue.setdefault(id, now)
        ahead = list(queue).index(id)
        queue[id] = now + (_WAITING_SECONDS if ahead else seconds)
        return ahead

    def leave(self, name: str, id: bytes) -> None:
        queue = self._queues.get(name, {})
        queue.pop(id, None)
        if not queue:
            self._queues.pop(name, None)
