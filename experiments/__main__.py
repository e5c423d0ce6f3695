"""Train with all nine rules on handwritten digits, or run the study NAME."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from experiments import results, studies
from experiments.data import DataError

MAIN_JOB = "digits"


def study_names() -> list[str]:
    modules = (module.name for module in pkgutil.iter_modules(studies.__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def load_study(name: str) -> ModuleType:
    return importlib.import_module(f"{studies.__name__}.{name.replace('-', '_')}")


def make_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        usage="%(prog)s [NAME] [options]",
        description=f"{name}: {load_study(name).__doc__}" if name in study_names() else __doc__,
        epilog=f"NAME is one of {', '.join(study_names())}. The default is {MAIN_JOB}.",
    )
    if name not in study_names():
        parser.error(f"there is no study {name!r}; choose from {', '.join(study_names())}")
    parser.add_argument("--list", action="store_true", help="list the studies")
    parser.add_argument("--quick", action="store_true", help="a small trial run, with no network")
    parser.add_argument("--replot", action="store_true", help="report the saved results again")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="where results go (default: results)"
    )
    if hasattr(study := load_study(name), "add_arguments"):
        study.add_arguments(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    named = bool(arguments) and not arguments[0].startswith("-")
    name = arguments[0] if named else MAIN_JOB
    options = make_parser(name).parse_args(arguments[1:] if named else arguments)
    if options.list:
        for name in study_names():
            print(f"{name:16} {str(load_study(name).__doc__).splitlines()[0]}")
        return
    # A trial run must not overwrite a long run's results.
    folder = options.out / (f"{name}-quick" if options.quick else name)
    saved = folder / "results.json"
    study = load_study(name)
    if not options.replot:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            results.save(study.run(options), saved)
        except DataError as error:
            sys.exit(f"error: {error}")
    elif not saved.exists():
        sys.exit(f"error: {saved} does not exist; run the study without --replot first")
    study.report(results.load(saved), folder)
    print(f"\nResults and figures are in {folder}")


if __name__ == "__main__":
    main(sys.argv[1:])
