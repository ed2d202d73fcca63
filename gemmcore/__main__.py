from gemmcore.cli import main

main()
