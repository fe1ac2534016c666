"""A worker that leaves ops so little scratch memory that the table's small samples go in tiles."""

from teletensor_worker import cli
from teletensor_worker.executor import plan
from teletensor_worker.ops import running, scratch, tall

plan._HEAVY_ELEMENTS = 1
running._CACHED_TILE = 64
tall._LEAST_HEIGHT = 2
scratch.ALLOWANCE = 1024
scratch.Room.unused = lambda self: 0

raise SystemExit(cli.main())
