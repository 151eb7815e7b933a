"""Each export, read back by the tool that it is for. Nothing here uses the network."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import pytest

from runfold.cli.main import execute
from runfold.reader.export.formats.parquet import Parquet
from runfold.reader.export.formats.tensorboard import TensorBoard
from runfold.reader.export.sink import as_row
from support.commands import as_process
from support.figures import MATRICES, WEIGHTS, log_figures
from support.needs import need
from support.watchers import Running, log_items, result

CONFIG = {"lr": 0.001, "net": {"layers": [64, 64]}, "a=b": "<b>x</b>"}
ROWS = [
    {"loss": 0.5, "mixed": 1, "<b>x</b>": 1, "=1+1": 2},
    {"loss": math.nan, "mixed": "# text", "late": -math.inf},
    {"loss": 0.25, "mixed": 3, "none": None},
]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))


def library(name):
    need(find_spec(name.partition(".")[0]), name)
    return import_module(name)


def publish(rig, rows=ROWS):
    producer = rig.producer(0, 1, config=CONFIG)
    log_items(producer, rows)
    rig.drain()
    return producer


def export(to, *options):
    assert execute(["export", "run", "--to", to, "--out", "out", *options]) == 0


def comparable(points):
    return [(step, "nan" if value != value else value) for step, value in points]


def test_parquet_has_one_exact_type_for_each_column(rig, capsys):
    parquet = library("pyarrow.parquet")
    first = {"n": 1, "flag": True, "text": "=1", "list": [1], "seed": 2**62 + 1, "huge": 10**30}
    publish(rig, [first | ROWS[0], ROWS[1] | {"n": 2, "seed": 1}, ROWS[2]])
    export("parquet")
    table = parquet.read_table("out")
    columns = {
        name: (str(table[name].type), table[name].to_pylist()) for name in table.schema.names
    }
    assert math.isnan(columns.pop("loss")[1][1])
    assert columns[":iteration"] == ("int64", [0, 1, 2])
    assert columns[":missing"][1] == [[], [], []]
    assert {name: column for name, column in columns.items() if name[0] != ":"} == {
        "<b>x</b>": ("double", [1, None, None]),
        "=1+1": ("double", [2, None, None]),
        "flag": ("bool", [True, None, None]),
        "huge": ("string", [str(10**30), None, None]),
        "late": ("double", [None, -math.inf, None]),
        "list": ("string", ["[1]", None, None]),
        "mixed": ("string", ["1", '"# text"', "3"]),
        "n": ("double", [1, 2, None]),
        "none": ("double", [None] * 3),
        "seed": ("int64", [2**62 + 1, 1, None]),
        "text": ("string", ["=1", None, None]),
    }
    assert "since the type changes: mixed\n" in capsys.readouterr().err


def test_parquet_is_written_a_group_at_a_time_with_a_key_that_only_the_last_has(monkeypatch):
    parquet = library("pyarrow.parquet")
    monkeypatch.setattr("runfold.reader.export.formats.parquet._GROUP_CELLS", 90)
    sink = Parquet("out")
    for iteration in range(100):
        sink.write(as_row(result(iteration, {"late": 1} if iteration == 99 else {}), bool))
    sink.close()
    assert parquet.ParquetFile("out").num_row_groups == 10
    assert parquet.read_table("out")["late"].to_pylist() == [None] * 99 + [1]


def test_a_followed_parquet_file_is_whole_after_ctrl_c(rig, tmp_path):
    parquet = library("pyarrow.parquet")
    with Running(tmp_path, "export", "run", "--to", "parquet", "--out", "out", "-f") as command:
        command.until(Path("out").exists)
        publish(rig)
        assert command.stop(signal.SIGINT) == 0
    assert parquet.read_table("out")[":iteration"].to_pylist() == [0, 1, 2]


def events():
    accumulators = library("tensorboard.backend.event_processing.event_accumulator")
    return accumulators.EventAccumulator("out", {"histograms": 0}).Reload()


def curve(tag):
    return comparable((event.step, event.value) for event in events().Scalars(tag))


def test_tensorboard_has_curves_text_and_the_config_once_however_often_it_is_exported(rig, capsys):
    library("tensorboard")
    publish(rig)
    export("tensorboard")
    export("tensorboard")
    assert len(list(Path("out").iterdir())) == 1
    assert curve("loss") == [(0, 0.5), (1, "nan"), (2, 0.25)]
    assert curve("mixed") == [(0, 1), (2, 3)]
    assert curve("late") == [(1, -math.inf)] and curve("<b>x</b>") == [(0, 1)]
    assert events().Scalars("loss")[2].wall_time == rig.reader().get(2).time
    (text,), (config,) = events().Tensors(":text/mixed"), events().Tensors(":config")
    assert json.loads(config.tensor_proto.string_val[0]) == CONFIG
    markdown = library("tensorboard.plugin_util").markdown_to_safe_html
    assert markdown(text.tensor_proto.string_val[0]).startswith("<pre><code># text")
    assert "skipped None (1 value): none" in capsys.readouterr().err


def publish_sweep(rig, names):
    for number, rig.run in enumerate(names):
        log_items(rig.producer(0, 1, config={"seed": number}), [{"loss": number}])
    rig.drain()


def test_tensorboard_gets_a_folder_inside_out_for_each_run_of_a_pattern(rig):
    accumulators = library("tensorboard.backend.event_processing.event_accumulator")
    publish_sweep(rig, ["plain", "../up", ".."])
    assert execute(["export", "*", "--to", "tensorboard", "--out", "out"]) == 0
    found = {}
    for folder in Path("out").iterdir():
        own = accumulators.EventAccumulator(str(folder)).Reload()
        config = json.loads(own.Tensors(":config")[0].tensor_proto.string_val[0])
        found[unquote(folder.name)] = config["seed"], own.Scalars("loss")[0].value
    assert found == {"plain": (0, 0), "../up": (1, 1), "..": (2, 2)}


def test_mlflow_gets_a_run_for_each_run_of_a_pattern(rig):
    mlflow = library("mlflow")
    publish_sweep(rig, ["a", "b"])
    assert execute(["export", "?", "--to", "mlflow", "--out", "out"]) == 0
    client = mlflow.MlflowClient(f"sqlite:///{Path('out/mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("runfold").experiment_id])
    found = {r.info.run_name: (r.data.params["seed"], r.data.metrics["loss"]) for r in runs}
    assert found == {"a": ("0", 0), "b": ("1", 1)}


def test_wandb_gets_a_run_for_each_run_of_a_pattern(rig):
    need(find_spec("wandb"), "wandb")
    publish_sweep(rig, ["a", "b"])
    assert as_process("export", "?", "--to", "wandb", "--out", "out").status == 0
    assert len(list(Path("out/wandb").glob("offline-run-*/run-*.wandb"))) == 2


def test_tensorboard_needs_neither_torch_nor_tensorflow(rig):
    library("tensorboard")
    publish(rig)
    program = (
        "import sys; sys.modules.update(torch=None, tensorflow=None, tensorboardX=None)\n"
        "from runfold.cli.main import main; main()"
    )
    arguments = "export", "run", "--to", "tensorboard", "--out", "out"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert curve("=1+1") == [(0, 2)]


def test_a_curve_takes_a_late_key_keeps_its_points_and_goes_back_for_a_resume():
    library("tensorboard")
    sink = TensorBoard("out", "run")
    sink.describe({}, 1000.0)
    for each in (
        *(result(iteration, {"x": iteration}) for iteration in range(4)),
        result(0, {"x": 99, "eval": 7}, revision=1),
        result(2, {"x": 20}, attempt=1),
    ):
        sink.write(as_row(each, bool))
    sink.close()
    assert curve("x") == [(0, 0), (1, 1), (2, 20)]
    assert curve("eval") == [(0, 7)]
    assert list(sink.remarks.values()) == [{"x": 1}]


def test_mlflow_has_every_number_under_a_name_of_its_own(rig, capsys):
    mlflow = library("mlflow")
    awkward = [
        "a?",
        "a!",
        "a_",
        "../up",
        "a//b",
        "/",
        "k" * 300,
        "k" * 301,
        "x" * 239 + "/y",
        "é:1",
    ]
    wide = {f"wide/{number}": number for number in range(1_100)}
    publish(rig, [*ROWS, wide | {key: 100 + number for number, key in enumerate(awkward)}])
    export("mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{Path('out/mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("runfold").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    history = client.get_metric_history(run.info.run_id, "loss")
    points = sorted((each.step, each.value) for each in history)
    assert comparable(points) == [(0, 0.5), (1, "nan"), (2, 0.25)]
    metrics, report = run.data.metrics, capsys.readouterr().err
    assert wide.items() <= metrics.items()
    names = {value: name for name, value in metrics.items() if name not in wide}
    for number, key in enumerate(awkward):
        name = names[100 + number]
        assert name == key or f"renamed {key!r} to {name!r}" in report
    assert (names[102], names[109]) == ("a_", "é:1")
    assert sorted(run.data.params.values()) == ["0.001", "<b>x</b>", "[64,64]"]
    assert run.data.params["net/layers"] == "[64,64]"
    assert "takes only numbers (1 value): mixed" in report and "1.8e308 (1 value): late" in report


def test_a_store_that_mlflow_cannot_open_is_named_without_its_password(rig, capsys):
    library("mlflow")
    publish(rig)
    assert execute(["export", "run", "--to", "mlflow", "--out", "nosuch://me:hunter2@store"]) == 1
    report = capsys.readouterr().err
    assert "MLflow can't start a run" in report and "hunter2" not in report


def wandb_records():
    (log,) = Path("out/wandb").glob("offline-run-*/run-*.wandb")
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(log)]
    return list(map(json.loads, subprocess.check_output(inspect).splitlines()))


def test_wandb_has_every_value_on_an_axis_of_iterations(rig, tmp_path):
    library("wandb")
    publish(rig, [*ROWS, {"_step": 50, "iteration": 60, "media": {"_type": "html-file"}}])
    with Running(tmp_path, "export", "run", "--to", "wandb", "--out", "out", "-f") as command:
        command.until(Path("out").exists)
        assert command.stop() == 0, command.err
    records = wandb_records()
    kinds = "run", "config", "metric", "history", "exit"
    of_type = {kind: [each[kind] for each in records if kind in each] for kind in kinds}
    rows = [each["item"] for each in of_type["history"]]
    assert [(row["iteration"], row.get("loss"), row.get("mixed")) for row in rows] == [
        (0, 0.5, 1),
        (1, "NaN", "# text"),
        (2, 0.25, 3),
        (3, None, None),
    ]
    assert (rows[0]["<b>x</b>"], rows[1]["late"]) == (1, "-Infinity")
    assert rows[0]["_timestamp"] == rig.reader().get(0).time
    renamed = dict(re.findall(r"renamed '(.*)' to '(.*)'", command.err))
    assert (rows[3][renamed["_step"]], rows[3][renamed["iteration"]]) == (50, 60)
    assert rows[3]["media"] == '{"_type":"html-file"}'
    assert of_type["metric"][0]["step_metric"] == "iteration"
    assert of_type["config"] == [{"update": CONFIG}]
    assert (of_type["run"][0]["display_name"], of_type["exit"][0]["exit_code"]) == ("run", 0)


def test_tensorboard_gets_real_histograms_a_table_and_a_curve_for_each_class(rig):
    library("tensorboard")
    log_figures(rig)
    export("tensorboard")
    first, _ = (each.histogram_value for each in events().Histograms("weights:histogram"))
    assert (first.bucket_limit, first.bucket) == ([0, 1, 2], [1, 2, 1])
    assert (first.min, first.num, first.sum) == (-5, 4, sum(WEIGHTS[0]))
    assert curve("val/class_recall/cat") == [(0, 0.5), (5, 1)]
    assert curve("load/0") == [(0, 0), (5, 1)]
    table = events().Tensors(":text/val/confusion")[0].tensor_proto.string_val[0]
    html = library("tensorboard.plugin_util").markdown_to_safe_html(table)
    assert "<tr><th>&lt;b&gt;dog&lt;/b&gt;</th><td>0</td><td>2</td><td>0</td></tr>" in html


def test_mlflow_gets_each_cell_and_tables_get_the_lists(rig):
    mlflow, parquet = library("mlflow"), library("pyarrow.parquet")
    log_figures(rig)
    export("parquet")
    matrices = parquet.read_table("out")["val/confusion"].drop_null().to_pylist()
    assert list(map(json.loads, matrices)) == MATRICES
    Path("out").unlink()
    export("mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{Path('out/mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("runfold").experiment_id])
    assert run.data.metrics["val/confusion/cat/cat"] == MATRICES[1][0][0]


def test_wandb_gets_its_own_histograms(rig, tmp_path):
    library("wandb")
    log_figures(rig)
    with Running(tmp_path, "export", "run", "--to", "wandb", "--out", "out", "-f") as command:
        command.until(Path("out").exists)
        assert command.stop() == 0, command.err
    first = next(each["history"]["item"] for each in wandb_records() if "history" in each)
    histogram = [first[f"weights:histogram.{name}"] for name in ("_type", "values", "bins")]
    assert histogram == ["histogram", [1, 2, 1], [-5, 0, 1, 2]]
    assert json.loads(first["val/confusion"]) == MATRICES[0]
