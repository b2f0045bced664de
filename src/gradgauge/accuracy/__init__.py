"""How far a result is from the right one, and whether that is within its bound."""
