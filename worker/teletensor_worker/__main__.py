from teletensor_worker.cli import main

main()
