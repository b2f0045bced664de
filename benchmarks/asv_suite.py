"""asv's entry point."""

from pathlib import Path

from gradgauge.integrations.asv import asv_benchmarks

globals().update(asv_benchmarks(Path(__file__).parent))
