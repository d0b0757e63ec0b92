from pannier.cli.main import main

main()
