from teletensor._cli import main

main()
