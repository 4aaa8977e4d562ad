"""`python -m tegula` is the `tegula` command."""

from tegula.cli import main

if __name__ == "__main__":
    main()
