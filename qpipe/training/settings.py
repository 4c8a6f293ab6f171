"""The settings of the `train` stage and of `qpipe.train_model`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from qpipe._utils.settings import Settings
from qpipe.data.settings import Augmentation

OptimizerName = Literal["adamw", "muon", "sgd"]


def _require_target(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("_target_"), str):
        raise ValueError("needs `_target_`, the class or function to call")
    return config


TargetConfig = Annotated[dict[str, Any], AfterValidator(_require_target)]


class ParameterGroup(Settings):
    """Parameters with hyperparameters of their own. What is unset is as for the other parameters."""

    layers: list[str] = Field(default=[], description="Names or globs of its modules; by default the group's name.")
    optimizer: OptimizerName | None = Field(default=None, description="The optimizer of these parameters.")
    lr: NonNegativeFloat | None = Field(default=None, description="Their peak learning rate; 0 freezes them.")
    weight_decay: NonNegativeFloat | None = Field(default=None, description="The weight decay of their weights.")
    momentum: float | None = Field(default=None, ge=0, lt=1, description="Their momentum, or AdamW's first beta.")


class TrainSettings(Settings):
    """How a model is trained. `create_schedule` fills in the settings that are None."""

    epochs: NonNegativeInt | Literal["as_needed"] | None = Field(
        default=None,
        description="Passes over the data, by default by task and dataset size; `as_needed` is 0 for a trained model.",
    )
    longer: PositiveFloat = Field(default=1.0, description="A factor on the default number of epochs.")
    batch_size: PositiveInt | None = Field(
        default=None, description="Images in a batch of each process; by default the task's."
    )
    accumulate: PositiveInt = Field(default=1, description="Batches whose gradients make one optimizer step.")
    optimizer: OptimizerName | None = Field(
        default=None, description="The optimizer: `adamw` by default, `muon`, or `sgd` with Nesterov momentum."
    )
    lr: PositiveFloat | None = Field(
        default=None, description="The peak learning rate; by default the task's, and less for a trained model or QAT."
    )
    weight_decay: NonNegativeFloat | None = Field(
        default=None, description="The decay of layer weights; by default 0.05, 0.0005 for SGD, and 0 in QAT."
    )
    momentum: float = Field(default=0.9, ge=0, lt=1, description="The momentum of SGD and Muon, or AdamW's first beta.")
    groups: dict[str, ParameterGroup] = Field(
        default={}, description="Parameters with their own optimizer, learning rate, weight decay or momentum."
    )
    clip_norm: PositiveFloat | None = Field(
        default=10.0, description="The norm that larger gradients are scaled down to; null disables clipping."
    )
    warmup: float = Field(
        default=0.1, ge=0, lt=1, description="The fraction of the steps over which the learning rate rises."
    )
    ema: bool | None = Field(
        default=None, description="Whether the result is a moving average of the weights; by default, except in QAT."
    )
    batchnorm: Literal["update", "frozen"] = Field(
        default="update", description="Whether BatchNorm's running statistics are updated or stay frozen."
    )
    freeze_ranges: NonNegativeInt | Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The step, or fraction of the steps, from which activation ranges stop learning."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto", description="The compute precision; `auto` is bf16 for a float model on hardware that has it."
    )
    augment: Augmentation | None = Field(
        default=None,
        description="Random changes to training images; unset `flip`, `hsv` and `scale` apply if they keep the class.",
    )
    label_weight: NonNegativeFloat | None = Field(
        default=None,
        description="The weight of the label loss; by default 1, or 0 if a teacher knows classes that the data lacks.",
    )
    teacher_weight: NonNegativeFloat = Field(
        default=1.0, description="The weight of the loss against the teacher's outputs."
    )
    feature_weight: NonNegativeFloat = Field(
        default=0.0, description="The weight of the loss against the teacher's feature maps."
    )
    watch: str | None = Field(
        default=None, description="`loss` or a metric of the task; the result is the epoch in which it was best."
    )
    holdout: float = Field(
        default=0.1, gt=0, lt=1, description="The fraction of the training samples that is held out to measure `watch`."
    )
    patience: PositiveInt | None = Field(
        default=None, description="Training stops after this many epochs in which `watch` did not improve."
    )
    loss: TargetConfig | None = Field(
        default=None, description="`_target_` and arguments of a `loss(outputs, targets)` that replaces the task's."
    )
    callbacks: list[TargetConfig] = Field(
        default=[], description="`_target_` and arguments of objects with on_start, on_step, on_epoch or on_end."
    )
    profile: bool = Field(default=False, description="Whether to write trace.json, a Chrome trace of five steps.")

    @model_validator(mode="after")
    def _require_watch_for_patience(self) -> Self:
        if self.patience and not self.watch:
            raise ValueError("`patience` needs `watch`, the metric that must improve")
        return self
