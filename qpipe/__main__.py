"""`python -m qpipe`, and the `qpipe` command."""

from qpipe.cli.main import main

if __name__ == "__main__":
    main()
