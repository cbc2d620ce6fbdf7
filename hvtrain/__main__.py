from hvtrain.cli.main import main

main()
