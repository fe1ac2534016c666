"""`teletensor token`"""

import argparse
import sys

from teletensor._cli.options import Commands
from teletensor_protocol import auth


def add_to(commands: Commands) -> None:
    summary = "print the token, creating one if there is none"
    details = (
        f"Prints the token that clients and workers here use: ${auth.TOKEN_VARIABLE}, else the "
        f"file that ${auth.TOKEN_FILE_VARIABLE} names, else ~/.config/teletensor/token, which is "
        "created if it is missing."
    )
    commands.add_parser("token", help=summary, description=details).set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    token = auth.find_token()
    if token is None:
        path = auth.default_token_path()
        token = auth.create_token(path)
        print(f"teletensor: wrote a new token to {path}", file=sys.stderr)
    print(token)
    return 0
