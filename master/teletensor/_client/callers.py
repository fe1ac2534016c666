"""Tells one thread's or task's calls from another's."""

import sys
import threading


def current() -> int:
    asyncio = sys.modules.get("asyncio")  # Importing it would slow the start.
    loop = asyncio and hasattr(asyncio, "current_task") and asyncio._get_running_loop()
    task = asyncio and loop and asyncio.current_task(loop)
    return id(task) if task else threading.get_ident()
