"""The folder that `feedrate run` puts on a program's path."""
