"""Watching a training script, and handing each of its calls to the engine."""
