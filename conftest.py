# Adds --device, --dtype and the other filters of `gradgauge run` to `pytest benchmarks`.
pytest_plugins = ["gradgauge.integrations.pytest_plugin"]
