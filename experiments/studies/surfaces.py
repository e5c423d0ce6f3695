"""The paths of all nine rules on Beale's function, at a saddle and in a ravine, animated."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from tqdm import tqdm

import sgdx
from experiments import plots
from experiments.results import Results, print_table

RATES = 10 ** np.linspace(-4, 2, 97)
STEPS = 300
ARRIVED, LEFT = 1e-3, 0.5


class Surface(NamedTuple):
    height: Callable[[Any, Any], Any]
    start: tuple[float, float]
    minimum: tuple[float, float] | None
    corners: tuple[tuple[float, float], tuple[float, float]]
    rules: tuple[str, ...] = plots.RULES


def beale(x: Any, y: Any) -> Any:
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


SURFACES = {
    "Beale": Surface(beale, (1, 1.5), (3, 0.5), ((-1, -2.5), (4.5, 2))),
    "Saddle": Surface(lambda x, y: x**2 - y**2, (-1, 1e-6), None, ((-1.2, -0.3), (0.6, 1.2))),
    "Ravine": Surface(
        lambda x, y: x**2 / 100 + y**2, (-9, 1), (0, 0), ((-10, -1.3), (4, 1.3)), plots.RULES[:3]
    ),
}


def loss(point: jax.Array, which: jax.Array) -> jax.Array:
    """The surface is chosen by the data, so that each rule compiles once."""
    return jax.lax.switch(which[0], [surface.height for surface in SURFACES.values()], *point)


def position(point: jax.Array, _: jax.Array) -> dict[str, jax.Array]:
    return {"x": point[0], "y": point[1]}


def paths_at_every_rate(name: str, rule: str) -> np.ndarray:
    """Points, indexed by rate, then step, then coordinate."""
    start, which = np.array(SURFACES[name].start, np.float32), [list(SURFACES).index(name)]
    grid, optimizer = {"learning_rate": RATES}, getattr(sgdx, rule)
    runs = sgdx.sweep(loss, start, np.array(which), optimizer, grid, epochs=STEPS, metrics=position)
    return np.insert(np.stack([runs.history["x"], runs.history["y"]], -1), 0, start, axis=1)


def choose_rate(surface: Surface, rule: str, paths: np.ndarray) -> int:
    """The rate with the least mean log height, of those whose path stays in the picture."""
    if surface.minimum is None:  # Nothing to tune for: a larger rate always falls faster.
        return int(np.abs(RATES - (1 if rule == "adadelta" else 0.01)).argmin())
    low, high = surface.corners
    inside = np.flatnonzero(((paths >= low) & (paths <= high)).all((1, 2)))
    heights = surface.height(paths[inside, :, 0], paths[inside, :, 1])
    return int(inside[np.log(heights + ARRIVED / 10).mean(1).argmin()])


def run(options: argparse.Namespace) -> Results:
    results: Results = {name: {} for name in SURFACES}
    for rule in tqdm(("sgd", "momentum") if options.quick else plots.RULES, desc="rules"):
        for name, surface in SURFACES.items():
            if rule in surface.rules:
                paths = paths_at_every_rate(name, rule)
                chosen = choose_rate(surface, rule, paths)
                results[name][rule] = {"rate": RATES[chosen], "path": paths[chosen]}
    return {"surfaces": results, "frames": 2 if options.quick else 75}


def summarise(surface: Surface, path: np.ndarray) -> list[str]:
    """The steps to arrive for good, or to leave the saddle; the overshoot; the greatest climb."""
    if surface.minimum is None:
        gone = np.abs(path[:, 1]) > LEFT
        return [str(gone.argmax()) if gone.any() else f"over {STEPS}", "", ""]
    heights = surface.height(*path.T)
    arrival = np.flatnonzero(heights > ARRIVED)[-1] + 1
    climb = (heights - np.minimum.accumulate(heights)).max() / heights[0]
    way = np.subtract(surface.minimum, surface.start)
    overshoot = max(((path - surface.minimum) @ way).max() / (way @ way), 0)
    return [
        str(arrival) if arrival <= STEPS else f"over {STEPS}",
        f"{overshoot:.0%}",
        f"{climb:.0%}",
    ]


def draw_contours(ax: Axes, name: str) -> None:
    surface = SURFACES[name]
    xlim, ylim = zip(*surface.corners, strict=True)
    x, y = np.meshgrid(np.linspace(*xlim, 200), np.linspace(*ylim, 200))
    heights = surface.height(x, y)
    levels = np.unique(np.quantile(heights, np.linspace(0.01, 0.97, 12)))
    ax.contour(x, y, heights, levels, colors="#cccccc", linewidths=0.7)
    ax.plot(
        *(surface.minimum or (0, 0)), "k*" if surface.minimum else "k+", markersize=10, zorder=3
    )
    ax.set(title=name, xlabel="x", ylabel="y", xlim=xlim, ylim=ylim)
    ax.grid(False)


def report(results: Results, folder: Path) -> None:
    fig, axes = plots.figure(3, height=4.2)
    trails, rows = [], []
    for ax, (name, runs) in zip(axes, results["surfaces"].items(), strict=True):
        draw_contours(ax, name)
        for rule, own in runs.items():
            path = np.array(own["path"])
            (line,) = ax.plot(*path.T, marker="o", markevery=[-1], lw=1.2, **plots.style(rule))
            trails.append((line, path))
            cells = summarise(SURFACES[name], path)
            rows.append([name, plots.label(rule), f"{own['rate']:.2g}", *cells])
    print_table(["Surface", "Rule", "Rate", "Steps to arrive or leave", "Overshoot", "Climb"], rows)
    title = fig.suptitle(f"step {STEPS}")
    plots.save(fig, folder / "surfaces.png")

    fig.set_layout_engine("none")
    canvas = FigureCanvasAgg(fig)

    def frame(step: int) -> Image.Image:
        title.set_text(f"step {step}")
        for line, path in trails:
            line.set_data(*path[: step + 1].T)
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    # Most of the action is early, so time speeds up.
    steps = np.unique(np.round(STEPS * np.linspace(0, 1, results["frames"]) ** 2).astype(int))
    save_gif([frame(step) for step in steps], folder / "surfaces.gif")


def save_gif(frames: list[Image.Image], path: Path) -> None:
    """With one palette for all frames, each stores only what has changed."""
    palette = frames[-1].quantize(255, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    milliseconds = [120] * len(rest) + [2000]
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
