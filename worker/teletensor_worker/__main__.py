from teletensor_protocol import startup

with startup.collector_paused():
    from teletensor_worker.cli import main

main()
