"""The papers' claims, tried at small scale on real data."""
