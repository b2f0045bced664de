"""`verify --search`: finding the worst small input, and shrinking it."""
