"""Run the three experiments, print their tables and draw their plots into a folder."""

import sys
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from gradgauge.reports.style import chart_style
from studies.papers import label_noise, policy_gradient, pruning

SEEDS = range(5)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    for study in (pruning, label_noise, policy_gradient):
        name = study.__name__.rpartition(".")[2]
        table = pd.DataFrame([row for seed in SEEDS for row in study.measure(seed)])
        print(f"\n{name}\n{study.summarise(table).round(1).to_string()}", flush=True)
        with chart_style():
            figure = Figure(figsize=(8, 3.2), layout="constrained")
            study.draw(figure, table)
            figure.savefig(folder / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
