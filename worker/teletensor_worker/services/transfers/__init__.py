"""The two ends of a copy between workers. Only `handover` touches a socket.

The master cuts a tensor into chunks, and for each sends the source an `Offer` and the destination a
`Take`, with the same ticket. An offer is a read whose result waits in the session's `Outlet`, and a
take is a write whose payload comes through an `Inlet`. Both run in their session's order, so the
source's later writes come after its offers, and a failure travels in place of the data.

Nothing can deadlock: only a session waits, never a worker, and a master issues each offer and take
as a pair, so the oldest unfinished pair can always go on.

A `Pull` says all that its sender still wants, so it can be repeated, and the source sends each
chunk once for each connection. That is the whole of recovery from a dropped connection.

Between workers on one host a chunk lies in a slot of the source's *passage*, and the connection
carries only the slot's number.

When one end is away, the other's session goes on without it, and the copy is finished later. The
source *postpones* its offers, and the destination sets its takes aside as *late*.
"""

from teletensor_worker.services.transfers.inlet import Dial as Dial
from teletensor_worker.services.transfers.outlet import refuse_pull as refuse_pull
from teletensor_worker.services.transfers.passages import Passages as Passages
from teletensor_worker.services.transfers.passages import RetiredPassages as RetiredPassages
from teletensor_worker.services.transfers.service import SessionTransfers as SessionTransfers
