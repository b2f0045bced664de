"""Each kind of code under test: how it is declared, varied, run and checked."""
