"""Several real processes on JAX's distributed runtime, against one process with the same devices in all."""

import contextlib
import functools
import itertools
import json
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TINY = f"--gin_file={Path(__file__).parents[1] / 'tiny.gin'}"
MACROS = {"Problem.vocabulary": "@Words()", "Problem.holdout": 0.05, "dropout_rate": 0.1, "log_period": 1}
MACROS |= {"FeedForward.activation": "silu", "Optimization.schedule": 1, "train_steps": 6}
LANGUAGE_MODEL = ["train", "--gin_file=gin/runs/quickstart.gin", TINY, "--gin.train_file=text.txt"]
TRANSFER = ["train", "--gin_file=gin/runs/transfer_tsv.gin", TINY, "--gin.train_file=text.tsv"]
TRANSFER += ["--gin.lambda_cycle=1", "--gin.training/Decoding.temperature=1"]
TRANSFER += ["--gin.Scorers.automatic=False", "--gin.Experiment.ranking=None"]
# On four hosts the last has a model axis across them, so that pairs of hosts read the same rows.
LAYOUTS = {
    "data": {},
    "tensor": {},
    "fsdp": {"mesh_shape": "batch:2,model:2", "validation_file": "held.tsv", "temperature": 1},
}
# Several commands in turn, to start Python once. The flags that join the processes go to the first.
IN_TURN = """
import gc, json, sys
from meshlm.cli import main

gc.set_threshold(100_000)
first, *others = json.loads(sys.argv[1])
for command in ([*first, *sys.argv[2:]], *others):
    assert main(command) == 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, generator = tmp_path_factory.mktemp("hosts"), random.Random(0)
    lines = [" ".join(generator.choices("abcdefgh", k=generator.randint(1, 6))) for _ in range(200)]
    (path / "text.txt").write_text("".join(f"{line}\n" for line in lines))
    labelled = [f"{line}\t{'xy'[n % 2]}\n" for n, line in enumerate(lines)]
    (path / "text.tsv").write_text("".join(labelled))
    (path / "held.tsv").write_text("".join(labelled[:13]))
    (path / "in.txt").write_text("".join(f"{line}\n" for line in lines[:13]))
    (path / "targets.txt").write_text("".join(f"{line}\n" for line in lines[13:26]))
    return path


def bindings(macros):
    return [f"--gin.{name}={value}" for name, value in macros.items()]


@contextlib.contextmanager
def started(folder, count, arguments, own=lambda index: [], program=("-m", "meshlm"), **macros):
    """`count` processes that have four devices between them."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, *program, *arguments, "--json", f"--simulate_devices={4 // count}"]
    command += bindings(macros)
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            joining = [
                f"--coordinator_address={address}",
                f"--num_processes={count}",
                f"--process_id={index}",
            ]
            process = subprocess.Popen(
                [*command, *(joining if count > 1 else []), *own(index)],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ended(processes, status):
    outputs = [process.communicate(timeout=1500) for process in processes]
    assert [each.returncode for each in processes] == [status] * len(processes), outputs
    return outputs


def run(folder, count, arguments, **macros):
    with started(folder, count, arguments, **macros) as processes:
        first, *others = ended(processes, 0)
    assert not any(out for out, _ in others)
    return json.loads(first[0])


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(path):
    """Keyed by line too, so that a step that is logged twice shows."""
    return {
        (number, line["step"], line["split"], name): value
        for number, line in enumerate(records(path / "metrics.jsonl"))
        for name, value in line.items()
        if name.endswith(("loss", "rate", "examples"))
    }


def wait_for_a_step(path, processes):
    while not (path / "metrics.jsonl").exists() or not (path / "metrics.jsonl").stat().st_size:
        assert all(process.poll() is None for process in processes), processes[0].communicate()
        time.sleep(0.01)


def commands_for(name, layout):
    """Trains. The model under FSDP is also validated, and then used by the other commands."""
    flags = [f"--gin_file=gin/layouts/{layout}.gin", f"--model_dir={name}/{layout}"]
    yield [*TRANSFER, *flags, *bindings(MACROS | {"Problem.holdout": 0, "train_steps": 3} | LAYOUTS[layout])]
    if layout != "fsdp":
        return
    trained = [f"--model_dir={name}/fsdp"]
    yield ["eval", *trained, "--split=test", "--gin.test_file=held.tsv"]
    trained += ["--input_file=in.txt", "--target_attribute=y"]
    yield ["predict", *trained, f"--output_file={name}/predictions.jsonl"]
    yield ["score", *trained, "--target_file=targets.txt", f"--output_file={name}/scores.jsonl"]


@functools.cache
def results_on(folder, count, layout):
    commands = json.dumps(list(commands_for(f"hosts_{count}", layout)))
    with started(folder, count, [commands], program=("-c", IN_TURN)) as processes:
        _, *others = ended(processes, 0)
    assert not any(out for out, _ in others)
    return folder / f"hosts_{count}"


@pytest.fixture(scope="module")
def one_host(folder):
    return results_on(folder, 1, "fsdp")


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.exhaustive)])
def many_hosts(folder, request):
    return results_on(folder, request.param, "fsdp")


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        pytest.param(*x, marks=() if x == (2, "fsdp") else pytest.mark.exhaustive)
        for x in itertools.product([2, 4], LAYOUTS)
    ],
)
def test_losses_are_those_of_one_process(folder, count, layout):
    expected = logged(results_on(folder, 1, layout) / layout)
    assert expected[2, 3, "train", "cycle_loss"] > 1
    assert logged(results_on(folder, count, layout) / layout) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["fsdp/evaluations/test-3.jsonl", "predictions.jsonl", "scores.jsonl"])
def test_eval_predict_and_score_give_the_lines_of_one_process_in_order(one_host, many_hosts, name):
    expected = records(one_host / name)
    assert len({each.get("output", each["log_probability"]) for each in expected}) > 6
    assert records(many_hosts / name) == [pytest.approx(each, abs=1e-4) for each in expected]


def test_one_host_writes_the_logs(many_hosts):
    assert len(list((many_hosts / "fsdp/tensorboard").iterdir())) == 1
    assert [line["split"] for line in records(many_hosts / "fsdp/metrics.jsonl")] == [
        *["train"] * 3,
        "validation",
    ]


def test_hybrid_pipeline_and_expert_layouts_on_two_hosts_give_the_losses_of_one_device(
    folder, meshlm, monkeypatch
):
    """Each host is a replica, or a stage, or has half of the experts."""
    macros = MACROS | {"Problem.holdout": 0, "train_steps": 3, "num_layers": 2, "LayerStack.scan": True}
    macros |= {"LayerStack.layers": "[@SelfAttention, @Experts]", "Experts.top_k": 2}
    del macros["FeedForward.activation"]
    model = [*LANGUAGE_MODEL, *bindings(macros)]
    layouts = {"hybrid": {"num_microbatches": 2}, "pipeline": {}, "experts": {}}
    commands = [
        [*model, f"--gin_file=gin/layouts/{name}.gin", f"--model_dir={name}", *bindings(own)]
        for name, own in layouts.items()
    ]
    monkeypatch.chdir(folder)
    with started(folder, 2, [json.dumps(commands)], program=("-c", IN_TURN)) as processes:
        meshlm(*model, "--model_dir=one_device", "--json").json()
        (_, messages), _ = ended(processes, 0)
    assert all(f"[{mesh}]" in messages for mesh in ("replica=2, batch=2", "stage=2, batch=2", "batch=4"))
    expected = logged(folder / "one_device")
    assert expected[2, 3, "train", "loss"] < expected[0, 1, "train", "loss"]
    for name in layouts:
        assert logged(folder / name) == pytest.approx(expected, abs=1e-4), name


def test_a_run_preempted_on_two_hosts_resumes_on_one(folder):
    macros = MACROS | {"mesh_shape": "batch:4", "parameter_layout_rules": "d_model:batch", "train_steps": 100}
    run(folder, 1, [*LANGUAGE_MODEL, "--model_dir=whole"], **macros)
    command = [*LANGUAGE_MODEL, "--model_dir=preempted"]
    with started(folder, 2, command, **macros) as processes:
        wait_for_a_step(folder / "preempted", processes)
        processes[1].send_signal(signal.SIGTERM)
        summary = json.loads(ended(processes, 75)[0][0])
    assert summary["preempted"] and summary["final_step"] < 100
    assert run(folder, 1, command, **macros)["start_step"] == summary["final_step"]
    assert logged(folder / "preempted") == pytest.approx(logged(folder / "whole"), abs=1e-4)


def test_hosts_that_differ_stop_with_a_message(folder):
    command = [*LANGUAGE_MODEL, "--model_dir=never"]
    with started(
        folder, 2, command, lambda index: [f"--gin.seed={index}"], mesh_shape="batch:4"
    ) as processes:
        for _, errors in ended(processes, 1):
            assert "Experiment.seed: 0 and 1" in errors and "Traceback" not in errors
    assert not (folder / "never").exists()


def test_a_mistake_on_one_host_ends_all_with_its_message(folder):
    with started(
        folder, 2, [*LANGUAGE_MODEL, "--model_dir=never"], lambda index: ["--gin.sed=1"][:index]
    ) as processes:
        for _, errors in ended(processes, 1):
            assert "Process 1: " in errors and "Did you mean 'seed'" in errors


# A TPU pod numbers its processes by their chips, whichever of them holds the coordinator.
RENUMBERED = """
import sys, jax
from meshlm.cli import main

process_index = jax.process_index
jax.process_index = lambda backend=None: 1 - process_index(backend)
sys.exit(main())
"""


def test_a_mistake_ends_all_alike_when_the_chief_does_not_hold_the_coordinator(folder):
    command = [*LANGUAGE_MODEL, "--model_dir=never", "--module_import=absent"]
    with started(folder, 2, command, program=("-c", RENUMBERED)) as (holder, other):
        other.communicate(timeout=120)
        assert holder.poll() is None
        holder.communicate(timeout=120)
        assert (holder.returncode, other.returncode) == (1, 1)


@pytest.mark.parametrize(
    ("address", "bind", "message"),
    [
        ("127.0.0.1:{busy}", "", "cannot listen at 127.0.0.1:{busy}"),
        ("localhost:{busy}", "127.0.0.1:{busy}", "cannot listen at 127.0.0.1:{busy}"),
        ("127.0.0.1:84760", "", "a port up to 65535"),
    ],
)
def test_an_address_that_will_not_do_is_a_mistake_and_no_crash(folder, monkeypatch, address, bind, message):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, bind, message = (x.format(busy=server.getsockname()[1]) for x in (address, bind, message))
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", bind)
        joining = [f"--coordinator_address={address}", "--num_processes=1", "--process_id=0"]
        with started(folder, 1, [*LANGUAGE_MODEL, "--model_dir=never", *joining]) as processes:
            assert message in ended(processes, 1)[0][1]


def test_when_a_process_dies_the_other_exits(folder):
    command = [*LANGUAGE_MODEL, "--model_dir=orphan", "--peer_timeout=10"]
    macros = MACROS | {"mesh_shape": "batch:4", "train_steps": 10**6}
    with started(folder, 2, command, **macros) as processes:
        wait_for_a_step(folder / "orphan", processes)
        processes[1].send_signal(signal.SIGSTOP)  # Unlike a kill, this closes no connection.
        processes[0].communicate(timeout=60)
        assert processes[0].returncode not in (0, 1)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_is_killed_the_other_says_so_in_one_line(folder, victim):
    command = [*LANGUAGE_MODEL, f"--model_dir=killed-{victim}", "--peer_timeout=10"]
    macros = MACROS | {"mesh_shape": "batch:4", "train_steps": 10**6}
    with started(folder, 2, command, **macros) as processes:
        wait_for_a_step(folder / f"killed-{victim}", processes)
        processes[victim].kill()
        errors = processes[1 - victim].communicate(timeout=60)[1]
    assert processes[1 - victim].returncode != 0
    assert "Another process of this run has ended" in errors.splitlines()[-1], errors
    assert "Traceback" not in errors and "stack trace" not in errors, errors
