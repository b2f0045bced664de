"""pytest-benchmark's entry point."""

from typing import Any


def test_case(benchmark: Any, gradgauge_case: Any) -> None:
    gradgauge_case(benchmark)
