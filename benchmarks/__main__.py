"""Run benchmarks and print a table for each: ``python -m benchmarks [NAME ...] [--quick]``."""

import argparse
import importlib
import pkgutil
import subprocess
import sys

import benchmarks
from benchmarks.harness import table_lines


def main():
    found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    names = [name for name in found if name != "harness" and not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=names, help="all by default")
    parser.add_argument("--quick", action="store_true", help="smaller inputs and fewer repeats")
    arguments = parser.parse_args()
    chosen = arguments.names or names
    if len(chosen) > 1:
        # A process inherits its parent's peak memory, so no benchmark may run after another's.
        for name in chosen:
            command = [sys.executable, "-m", "benchmarks", name, *["--quick"] * arguments.quick]
            subprocess.run(command, check=True)
        return
    print(f"\n## {chosen[0]}\n")
    rows = importlib.import_module(f"benchmarks.{chosen[0]}").run(arguments.quick)
    for line in table_lines(rows):
        print(line, flush=True)


if __name__ == "__main__":
    main()
