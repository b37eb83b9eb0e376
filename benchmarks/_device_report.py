"""Run the device tests and the benchmarks of a step on this machine's accelerator, and print a short report."""

import subprocess
import sys

import lightning
import torch

AREAS = ("overhead", "privacy", "private_text", "corruption", "long_tail", "attacks", "matching", "audit", "repair")


def main() -> int:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        print("torch finds no accelerator here. `make test` and `make benchmarks` cover the CPU.", file=sys.stderr)
        return 1
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, lightning {lightning.__version__}\n", flush=True)
    commands = [["pytest", "-m", "gpu", "-q", "--tb=line", "--disable-warnings"]]
    # A process for each area, so that one failure does not hide the others' figures.
    commands += [["benchmarks", area, "--device", device.type] for area in AREAS]
    failed = [words for words in commands if subprocess.run([sys.executable, "-m", *words], check=False).returncode]
    for words in failed:
        print(f"Failed: python -m {' '.join(words)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
