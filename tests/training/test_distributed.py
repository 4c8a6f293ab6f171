"""Real processes: two gloo ranks under torchrun, and runs that are killed."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import qpipe
from qpipe.data.settings import Augmentation
from qpipe.evaluation.scoring import score_model
from qpipe.training.data import SampleData
from qpipe.training.process_group import ProcessGroup
from qpipe.training.settings import TrainSettings

USER_MODULE = "tests.training.user_code"
RECIPE = """
defaults:
  - override /model: custom
  - override /data: imagefolder
model: {_target_: USER_MODULE.create_classifier_with_dropout, trained: false}
data: {image_size: 16, root: 'DATA_ROOT'}
stages:
  prune:    {schedule: linear, ratio: 0.5}
  float:    {uses: train, input: prune, epochs: 2, precision: fp32,
             callbacks: [_target_: USER_MODULE.FingerprintWriter]}
  speedup:  {input: float}
  quantize: {input: speedup, samples: 16}
  qat:      {uses: train, input: quantize, teacher: float, epochs: 2, freeze_ranges: 0.5, export_every: 1,
             callbacks: [_target_: USER_MODULE.FingerprintWriter]}
"""
FLOAT_ONLY = ["tracking=none", "~stages.speedup", "~stages.quantize", "~stages.qat"]
TASK_PLUGIN = """
import os
from pathlib import Path

from PIL import Image

from qpipe.tasks.classification import Classification
from qpipe.tasks.registry import register_task
from tests.helpers import create_classifier
from tests.training.utils import create_untrained_model


@register_task("tagging")
class Tagging(Classification):
    role_sets = (frozenset({"tags"}),)

    @classmethod
    def infer_roles(cls, shapes):
        return None

    @classmethod
    def count_classes(cls, shapes):
        return [shapes["tags"][-1]]

    def compute_loss(self, outputs, batch):
        return super().compute_loss({"logits": outputs["tags"]}, batch)

    def create_records(self, outputs, batch):
        return super().create_records({"logits": outputs["tags"]}, batch)


def create_model():
    return create_untrained_model(create_classifier(), ["circle", "square", "triangle"], 16, role="tags")


def open_and_record(path, *args, open_image=Image.open, **kwargs):
    with Path(f"opened{os.environ['RANK']}.txt").open("a") as file:
        print(getattr(path, "name", path) if hasattr(path, "read") else path, file=file)
    return open_image(path, *args, **kwargs)


Image.open = open_and_record
"""


@pytest.fixture(autouse=True)
def _create_project(_isolated, monkeypatch, dataset):
    data_root = dataset.train[0].path.parents[2]
    Path("recipes").mkdir()
    Path("recipes/small.yaml").write_text(
        RECIPE.replace("USER_MODULE", USER_MODULE).replace("DATA_ROOT", str(data_root))
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def run_command(*overrides, rank_count=1):
    launcher = []
    if rank_count > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={rank_count}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "-m", "qpipe", "+recipe=small", *overrides]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def read_summary():
    (path,) = Path("outputs").glob("2*/*/summary.json")
    return json.loads(path.read_text())


def test_two_ranks_train_one_model_and_only_rank_0_writes(dataset):
    from mlflow import MlflowClient

    process = run_command(rank_count=2)
    output = process.stdout + process.stderr
    assert process.returncode == 0, output
    assert "Warning" not in output, output
    rows_by_rank = [Path(f"rank{rank}.txt").read_text().splitlines() for rank in (0, 1)]
    assert len(rows_by_rank[0]) == 2
    for rows in zip(*rows_by_rank, strict=True):
        digests, losses = zip(*map(str.split, rows), strict=True)
        assert digests[0] == digests[1]
        assert losses[0] != losses[1]

    qat_summary = read_summary()["stages"]["qat"]
    model = qpipe.load(qat_summary["files"]["model"])
    assert not any(name.startswith("module.") for name in model.state_dict())
    assert qat_summary["metrics"]["top1"] == score_model(model, dataset.val)["top1"]
    client = MlflowClient("sqlite:///mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("qpipe").experiment_id])
    artifact_paths = {artifact.path for artifact in client.list_artifacts(run.info.run_id, "qat")}
    assert {"qat/epoch_1.onnx", "qat/epoch_2.onnx"} <= artifact_paths


def test_a_worker_loads_plugins_decodes_its_shard_and_fails_the_run_when_killed(dataset):
    Path("tagging.py").write_text(TASK_PLUGIN)
    process = run_command(
        *FLOAT_ONLY,
        "plugins=[tagging]",
        "model._target_=tagging.create_model",
        "stages.prune.schedule=one_shot",
        f"stages.float.callbacks=[{{_target_:{USER_MODULE}.StepCounter,kill_step:20,kill_rank:1}}]",
        rank_count=2,
    )
    assert Path("killed").exists(), process.stdout + process.stderr
    assert process.returncode != 0
    assert read_summary()["stages"]["float"]["status"] == "failed"
    assert len(set(Path("opened1.txt").read_text().splitlines())) == len(dataset.train) // 2


@pytest.mark.parametrize(("sample_count", "world_size"), [(12, 3), (13, 3), (3, 4)])
def test_ranks_keep_equal_shards_that_cover_the_data(model, dataset, sample_count, world_size):
    samples = dataset.train[:sample_count]
    shards = []
    for rank in range(world_size):
        process_group = ProcessGroup()
        process_group.rank = rank
        process_group.world_size = world_size
        data = SampleData(samples, model, TrainSettings(), 0, process_group)
        first_epoch, second_epoch = (
            {sample for batch in data.iterate_epoch(epoch, Augmentation()) for sample in batch.samples}
            for epoch in (1, 2)
        )
        assert first_epoch == second_epoch
        shards.append(first_epoch)
    assert len({len(shard) for shard in shards}) == 1
    assert set().union(*shards) == set(samples)


def test_a_killed_run_resumes_to_the_same_result(capsys):
    overrides = [
        *FLOAT_ONLY,
        "stages.float.epochs=3",
        f"stages.float.callbacks=[{{_target_:{USER_MODULE}.StepCounter,kill_step:25}}]",
    ]
    assert run_command(*overrides).returncode == -signal.SIGKILL
    resumed = qpipe.run("small", overrides)["stages"]
    assert "resuming after epoch" in capsys.readouterr().out
    assert resumed["prune"]["status"] == "cached"
    uninterrupted = qpipe.run("small", [*overrides, "cache_dir=other"])["stages"]
    paths = [Path(stages["float"]["files"]["model"], "tensors.safetensors") for stages in (resumed, uninterrupted)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert not list(Path("outputs/cache").glob("*.progress"))
