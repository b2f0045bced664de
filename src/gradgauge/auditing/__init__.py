"""`gradgauge audit`: recording the calls of a training step, and handing each to the engine."""
