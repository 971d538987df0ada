"""Time lightning-bio and its rivals side by side, and print the ratios.

Run it in the project's environment, on an idle machine. Each timed program has its own process.
"""

import argparse
from importlib import import_module

SUITES = (
    "generation",
    "engine",
    "folds",
    "search",
    "commands",
    "words",
    "startup",
    "swarm",
    "dendrites",
    "recurrent",
    "convolutional",
    "table",
    "defaults",
    "estimators",
    "related",
    "features",
    "kernels",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=SUITES, metavar="SUITE", help="any of %(choices)s"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    args = parser.parse_args()
    for name in args.suites or SUITES:
        print(f"\n{name}\n")
        import_module(f"benchmarks.{name}").run_suite(args.repeats)
