"""`python -m feedrate`."""

from feedrate.cli import main

if __name__ == "__main__":
    main()
