"""Finding a small failing input, saving it and replaying it."""
