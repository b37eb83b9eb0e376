"""Run the benchmarks and print a Markdown table."""

import argparse
import importlib
import pkgutil

import torch

import benchmarks
from benchmarks.harness import use_one_quiet_thread


def main() -> None:
    areas = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name[0] != "_" and m.name != "harness"]
    parser = argparse.ArgumentParser(description=benchmarks.__doc__)
    parser.add_argument("areas", nargs="*", help=f"any of {', '.join(areas)}; all by default")
    parser.add_argument("--device", default="cpu", type=torch.device)
    arguments = parser.parse_args()
    if unknown := set(arguments.areas) - set(areas):
        parser.error(f"no benchmark is called {unknown.pop()!r}; choose from {', '.join(areas)}")
    use_one_quiet_thread()
    print("| figure | measured | target | met |\n| --- | --- | --- | --- |")
    for area in arguments.areas or areas:
        torch.manual_seed(0)
        for figure in importlib.import_module(f"benchmarks.{area}").run(arguments.device):
            limits = (("≤", figure.at_most), ("≥", figure.at_least))
            target = ", ".join(f"{sign} {limit:g}" for sign, limit in limits if limit is not None)
            verdict = "" if not target else "yes" if figure.met else "**no**"
            value = f"{figure.value:.3g}" if figure.value < 1000 else f"{figure.value:,.0f}"
            print(f"| {figure.name} | {value} {figure.unit} | {target} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
