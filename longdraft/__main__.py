"""`python -m longdraft` is the command."""

from longdraft.cli.main import main

main()
