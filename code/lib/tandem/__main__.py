from tandem.cli.main import main

main(prog_name="tandem")
