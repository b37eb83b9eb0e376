"""Repeat a private search with and without the floor under the clipping bound, and print the winners' test scores.

One search is one random draw, so a claim needs many. Each spends its ε anew: use this on public data only.
"""

import argparse
import logging
import warnings
from pathlib import Path

import yaml
from lightning.pytorch import LightningDataModule, Trainer

from lightning_robust.config import Spec
from lightning_robust.reports import private_search
from lightning_robust.workflows.compare._comparison import estimate
from lightning_robust.workflows.compare._tables import format_estimate

METRICS = ("balanced_accuracy", "worst_class_accuracy")
SEARCH_OPTIONS = ("trainer", "mean_runs", "distribution", "monitor")


def main(config_path: Path, repeats: int) -> None:
    config = yaml.safe_load(config_path.read_text())
    data = Spec(config["data"]).build(LightningDataModule)
    options = {name: config[name] for name in SEARCH_OPTIONS}
    print("| floor | balanced accuracy (%) | worst class accuracy (%) | total ε |\n| --- | --- | --- | --- |")
    for floor in (0.0, 0.1):
        method = Spec(config["model"]).updated({"clipping": {"init_args": {"lower_bound": floor}}}).source
        winners = [private_search(method, data, config["candidates"], **options) for _ in range(repeats)]
        tester = Trainer(devices=1, logger=False, enable_progress_bar=False)
        scores = [tester.test(winner.module, data, verbose=False)[0] for winner in winners]
        cells = [format_estimate(estimate([row[f"test/{name}"] for row in scores]), name) for name in METRICS]
        print(f"| {floor:g} | {' | '.join(cells)} | {winners[0].epsilon:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config of `lightning-robust search`")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main(arguments.config, arguments.repeats)
