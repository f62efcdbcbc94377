"""The folder that `system.injection` puts on a program's path."""
