from whynext.cli.main import main

main()
