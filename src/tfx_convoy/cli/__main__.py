from tfx_convoy.cli.main import main

main()
