from pathlib import Path

import torch

from qpipe._utils.cpus import get_worker_count
from qpipe.data import demo
from qpipe.data.reading import read_dataset
from qpipe.data.settings import Augmentation, DataSettings
from qpipe.ir.preprocessing import Preprocessing
from qpipe.tasks.loading import create_loader
from tests.helpers import capture_module, create_classifier


def test_workers_give_the_same_batches_and_each_pass_differs(monkeypatch):
    demo.write_box_dataset(Path())
    samples = read_dataset(DataSettings(format="yolo", root=".")).train[:11]
    preprocessing = Preprocessing(size=16, resize="letterbox")
    signature = capture_module(create_classifier()).signature.replace(task="detection", preprocessing=preprocessing)
    passes = []
    for cores in (1, 8):
        monkeypatch.setattr("qpipe._utils.cpus.count_usable_cpus", lambda cores=cores: cores)
        batches = create_loader(samples, signature, 2, Augmentation())
        passes.append([torch.cat([batch.inputs[0] for batch in batches]) for _ in range(2)])
    assert get_worker_count() == 2
    torch.testing.assert_close(passes[0], passes[1], rtol=0, atol=0)
    assert not torch.equal(*passes[0])
    assert [sample for batch in create_loader(samples, signature, 4) for sample in batch.samples] == samples
