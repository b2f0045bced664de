"""Where cases come from: a suite, flags on the command line, or a saved case."""
