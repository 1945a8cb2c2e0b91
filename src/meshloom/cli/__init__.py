"""The command line: the only part of meshloom that prints or exits."""
