"""A task: count the objects in an image."""

import statistics

import torch

import qpipe


@qpipe.register_task("counting")
class Counting(qpipe.Task):
    label_type = qpipe.BoxLabel
    role_sets = (frozenset({"count"}),)
    metrics = (qpipe.Metric("count_error", "count error", higher_is_better=False, maximum=None, default_max_drop=0.1),)
    default_preprocessing = {"resize": "stretch"}

    def augment_example(self, example, draw_example, augmentation, random):
        return example  # a crop would change the count

    def collate_labels(self, labels):
        return torch.tensor([[float(len(label.boxes))] for label in labels])

    def compute_loss(self, outputs, batch):
        return (outputs["count"] - batch.targets).square().mean()

    def create_records(self, outputs, batch):
        return (outputs["count"] - batch.targets).abs().flatten().tolist()[: len(batch.samples)]

    def compute_metrics(self, records):
        return {"count_error": statistics.fmean(records)}
