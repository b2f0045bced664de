"""The cases of a suite, in the forms that asv and pytest-benchmark expect."""
