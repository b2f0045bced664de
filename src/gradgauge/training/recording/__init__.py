"""Recording a training run beside its float64 twin."""
