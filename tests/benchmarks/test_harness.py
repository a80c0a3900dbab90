"""Processes take turns, and their figures are reported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import command
from benchmarks.harness import machine
from benchmarks.harness.processes import Command, run, run_in_turns
from benchmarks.harness.report import Report

ROOT = Path(__file__).parents[2]


def python(source, **variables):
    return Command([sys.executable, "-S", "-c", source], variables)


def test_processes_take_turns_and_their_times_leave_out_the_pauses(tmp_path):
    def worker(name, seconds):
        return python(
            "import sys, time\n"
            "for step in range(3):\n"
            f"    for _ in range(10): time.sleep({seconds} / 10)\n"
            f"    with open({str(tmp_path / 'log')!r}, 'a') as file: file.write({name!r})\n"
            "    print('step', step, file=sys.stderr)\n"
        )

    quick, slow = run_in_turns([worker("a", 0.2), worker("b", 0.8)], "step ")
    assert (tmp_path / "log").read_text() == "ababab"
    assert quick.seconds_until("step 2") - quick.seconds_until("step 0") < 1.5 < slow.seconds


def test_a_process_gets_the_allocator_settings_and_its_own_variables():
    source = "import os; print([int(os.environ[x]) for x in ('MALLOC_ARENA_MAX', 'OWN')])"
    assert run(python(source, OWN=7)).json() == [1, 7]


def test_a_failure_shows_what_the_process_said():
    with pytest.raises(SystemExit, match=r"status 1:\nno luck"):
        run(python("raise SystemExit('no luck')"))


def test_the_harness_stays_small_enough_to_measure_peak_memory():
    source = "import sys, benchmarks.command; print({'jax', 'torch', 'meshlm'} & set(sys.modules))"
    assert run(Command([sys.executable, "-c", source])).output == "set()\n"


def test_contenders_alternate_and_a_ratio_is_taken_round_by_round(capsys):
    rates = iter([10.0, 5.0, 1.0, 30.0, 10.0, 9.0, 20.0, 20.0, 50.0])
    report = Report()
    contenders = dict.fromkeys(["ours", "peer a", "peer b"], lambda: {"x/s": next(rates)})
    comparison = report.alternate("Title", contenders, 3)
    comparison.ratio("Speed", "ours", comparison.fastest("peer", "x/s"), "x/s")
    comparison.ratio("Speed", "ours", comparison.fastest("absent", "x/s"), "x/s")
    assert report.json()[0]["ratios"] == {
        "Speed, ours / peer a": {"median": 2, "min": 1, "max": 3, "rounds": [2, 3, 1]}
    }
    assert "ours    20.00 x/s (10.00 to 30.00)\n" in capsys.readouterr().out


def test_the_processor_is_named_with_its_model_and_vector_units():
    cpuinfo = "cpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon\nflags\t\t: sse avx2\n"
    assert machine.processor(cpuinfo) == "Xeon (cpu family 6, model 85, avx2)"


def test_the_command_passes_its_flags_on_and_writes_json(tmp_path, monkeypatch):
    def workload(options, report):
        assert options.peers == [] and options.bound({"a": 1}) == {"a": 1, "Decoding.beam_size": "2"}
        with pytest.raises(SystemExit, match=r"sets Decoding\.beam_size itself"):
            options.bound({"beam_size": 4})
        report.alternate("Title", {"meshlm": lambda: {"s": 2.0}}, options.rounds)

    monkeypatch.setitem(command.WORKLOADS, "start", workload)
    command.main(["start", "--peers=none", "--gin.Decoding.beam_size=2", f"--json_file={tmp_path}/out.json"])
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["machine"]["processor"]
    assert results["workloads"]["start"][0]["contenders"]["meshlm"]["s"]["rounds"] == [2.0] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lm", "--data_dir is needed for lm"),
        ("start --round=1", "neither one of these flags"),
        ("start --rounds=0", "above 0"),
        ("start --steps=12", "multiple of 5"),
        ("start --peers=torch", "some of eager,compiled"),
        ("start --json_file=absent/out.json", "a folder that exists"),
    ],
)
def test_a_mistake_is_refused_before_any_work(words, message, capsys):
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("script", ["benchmark.py", "benchmark_data.py"])
def test_the_scripts_run_from_any_folder(script, tmp_path):
    words = [sys.executable, ROOT / "scripts" / script, "--help"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout.startswith("usage:")
