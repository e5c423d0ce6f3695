"""`fit` across two processes, on the loopback address.

Starting them is slow, so one pair runs this file: the docs' example, and then the other cases.
"""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgdx
from tests.common import Loader

ROOT = Path(__file__).parent.parent
# Indexed by batch, process and example.
SHARES = np.random.default_rng(2).standard_normal((6, 2, 32, 16), np.float32)


def loss(w, x):
    return jnp.mean((x @ w - x.sum(axis=1)) ** 2)


def as_lists(history):
    return {name: column.tolist() for name, column in history.items()}


def run_in_each_process():
    example = runpy.run_path(str(ROOT / "docs/examples/two_processes.py"))
    rank, w = jax.process_index(), example["w"]
    own = SHARES[:, rank]

    def fit(data, **options):
        # With the example's loss and optimizer, its compiled step is used again.
        return sgdx.fit(example["loss"], w, data, sgdx.adam(0.1), **{"epochs": 3} | options)

    def stop_at_second_record(result):
        return "stop" if result.checkpoint.step == 6 else None

    # Process 1 has one batch too many, and the only callback.
    callback = stop_at_second_record if rank else None
    stopped = fit(Loader(own[: 3 + rank]), validation=Loader(own[4:]), callback=callback)

    with pytest.raises(sgdx.DivergenceError, match="at step 2"):
        fit(Loader([own[0], own[1] * (np.nan if rank else 1), own[2]]))
    with pytest.raises(ValueError, match="must have equal shapes"):
        fit(Loader([own[0, rank:]]))
    with pytest.raises(ValueError, match="the same epochs"):
        fit(Loader(own), epochs=1 + rank)
    with pytest.raises(ZeroDivisionError if rank else RuntimeError):
        fit((x * (1 / (1 - rank)) for x in own), epochs=1)
    with pytest.raises(ValueError, match="arrays of this process alone"):
        fit(own[0])
    with pytest.raises(ValueError, match="sweep runs in one process"):
        sgdx.sweep(loss, w, own[0], sgdx.sgd, {"learning_rate": [0.1]})
    print("history:", json.dumps(as_lists(stopped.history)))


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_two_processes_train_as_one_does():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, f"--port={port}"]
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in "01"
    ]
    try:
        printed = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    def agreed(prefix):  # Gloo prints to the same stream
        first, second = (text.split(prefix)[1].splitlines()[0] for text in printed)
        assert first == second
        return json.loads(first)

    assert agreed("8 of 16 weights' moments are here; the loss is") < 0.05
    history, whole = agreed("history:"), SHARES.reshape(6, 64, 16)
    options = {"epochs": 2, "validation": Loader(whole[4:])}
    alone = sgdx.fit(loss, jnp.zeros(16), Loader(whole[:3]), sgdx.adam(0.1), **options).history
    assert history.keys() == alone.keys()
    for name, column in alone.items():
        np.testing.assert_allclose(history[name], column, rtol=1e-5)


if __name__ == "__main__":
    run_in_each_process()
