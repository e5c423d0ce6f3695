"""Time sgdx beside optax, and beside torch where it is installed, on JAX's default device."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import optax

from experiments import results
from experiments.benchmark import (
    contenders,
    fitting,
    h100,
    interfaces,
    meshes,
    recipes,
    releasing,
    rivals,
    skip_gram,
    small,
    steps,
    switch,
)

SECTIONS = {
    "recipe": recipes.alone,
    "wide-net": recipes.wide_net,
    "train-step": releasing.train_step,
    "rules": steps.rules,
    "trees": steps.trees,
    "small": small.small,
    "small-sweep": small.small_sweep,
    "compile": steps.compiling,
    "muon": rivals.muon,
    "8-bit": rivals.eight_bit,
    "rows": interfaces.rows,
    "skip-gram": skip_gram.skip_gram,
    "eager": interfaces.eager,
    "fit": fitting.fit,
    "iterator": fitting.iterator,
    "sweep": fitting.sweep,
    "training": interfaces.training,
    "switch": switch.switch,
}
# Only when asked for: the first three need the `h100` extra, and the last needs 11 GB.
OPTIONAL = {
    "h100": h100.h100,
    "meshes": meshes.meshes,
    "peak": releasing.peak,
    "large": releasing.large,
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    sections = SECTIONS | OPTIONAL
    parser.add_argument("--only", nargs="+", choices=sections, default=list(SECTIONS))
    parser.add_argument("--rules", nargs="+", choices=contenders.RULES, help="for every section")
    parser.add_argument("--dtypes", nargs="+", choices=steps.DTYPES, help="for every section")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark.json"))
    options = parser.parse_args(arguments)
    machine = f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}"
    print(machine)
    saved: results.Results = {"machine": machine}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        print(f"\n{sections[name].__doc__}", flush=True)
        rows = saved[name] = list(sections[name](options))
        header = list(dict.fromkeys(column for row in rows for column in row))
        results.print_table(header, ([_show(row.get(k, "")) for k in header] for row in rows))
        results.save(saved, options.out)


def _show(cell: object) -> object:
    return format(cell, ".0f" if cell >= 100 else ".3g") if isinstance(cell, float) else cell


if __name__ == "__main__":
    main(sys.argv[1:])
