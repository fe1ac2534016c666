"""The real worker, on a network of the soak's making: `soak_worker.py ROUTES [ARGUMENTS]`.

ROUTES maps the address that each other worker advertises to this one's own link to it, in JSON.
"""

import json
import sys

from teletensor_worker import cli
from teletensor_worker.server.router import Router

ROUTES, dial = json.loads(sys.argv.pop(1)), Router.dial

Router.dial = lambda router, source: dial(router, source._replace(endpoint=ROUTES[source.endpoint]))

cli.main()
