import pytest
import torch

import gradgauge


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compared():
    """Record `train(False)` as a and `train(True)` as b, and return their diff."""

    def compare(train, steps=2, **options):
        for name in "ab":
            torch.manual_seed(0)
            with gradgauge.record(name, steps=steps, **options):
                train(name == "b")
        return gradgauge.diff("a", "b")

    return compare
