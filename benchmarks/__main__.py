"""Run benchmarks and print a table for each: ``python -m benchmarks [NAME ...] [--quick]``."""

import argparse
import importlib
import pkgutil

import benchmarks
from benchmarks.harness import table_lines


def main():
    found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    names = [name for name in found if name != "harness" and not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=names, help="all by default")
    parser.add_argument("--quick", action="store_true", help="smaller inputs and fewer repeats")
    arguments = parser.parse_args()
    for name in arguments.names or names:
        print(f"\n## {name}\n")
        rows = importlib.import_module(f"benchmarks.{name}").run(arguments.quick)
        for line in table_lines(rows):
            print(line, flush=True)


if __name__ == "__main__":
    main()
