from nnslim.cli.app import main

main()
