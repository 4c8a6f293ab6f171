"""What qpipe has done to a model. It is saved with the model, and is no part of an exported file's interface."""

from typing import Any, Self

from pydantic import Field

from qpipe._utils.settings import Settings

ChannelIndices = dict[str, dict[int, list[int]]]  # tensor name -> axis -> indices
ChannelMasks = ChannelIndices  # the indices that are held at zero


class FoldedConstant(Settings):
    """A stored tensor that replaces an expression of the source module's tensors."""

    sources: tuple[str, ...] = Field(description="The tensors that the expression reads.")
    shape: tuple[int, ...] = Field(description="The shape of the result before any channel was removed.")
    is_reshape: bool = Field(description="Whether the expression only reshapes its one source.")


class RemovedBlock(Settings):
    """A residual block whose branch was removed."""

    module: str = Field(description="The module whose `forward` adds the branch to the skip connection.")
    branch_modules: tuple[str, ...] = Field(description="The modules that computed the branch.")


class MergedStem(Settings):
    """The first layers of a model, replaced by one convolution of non-overlapping patches."""

    layer: str = Field(description="The convolution that now reads the image.")
    removed_modules: tuple[str, ...] = Field(description="The modules that ran before it.")


class DropInRecord(Settings):
    """What a source needs in order to give an exported file the form that its application expects."""

    source: str = Field(description="The registered source whose `drop_in_form` applies.")
    options: dict[str, Any] = Field(default={}, description="JSON data, whose keys that source defines.")


class ModelHistory(Settings):
    """The state that one stage leaves for the next."""

    trained: bool = Field(default=True, description="False while some weights still have to learn the task.")
    new_layers: tuple[str, ...] = Field(
        default=(), description="Untrained modules beside pretrained ones, which get a higher learning rate."
    )
    drop_in: DropInRecord | None = Field(default=None, description="The form that exported files take.")
    augmentation: dict[str, Any] = Field(
        default={}, description="The augmentation that the source was trained with, which is training's default."
    )
    float_training: dict[str, Any] | None = Field(
        default=None, description="The last float schedule, from which QAT derives its own."
    )
    masks: ChannelMasks = Field(default={}, description="The channels that `prune` masked and `speedup` will remove.")
    sparse: bool = Field(default=False, description="Whether training keeps the zeros in the weights.")
    pending_pruning: dict[str, Any] | None = Field(
        default=None, description="A pruning schedule for the next training to carry out."
    )
    fractions_after_layer_removal: dict[str, float] = Field(
        default={}, description="The fractions of `macs` and `parameters` left by the layers that `prune` removed."
    )
    target: str | None = Field(default=None, description="The target that the quantizers were placed for.")

    # Structural edits, under the source module's names. `restore_module` replays them.
    kept_channels: ChannelIndices = Field(
        default={}, description="The indices in the source's tensors of the channels that `speedup` kept."
    )
    folded_constants: dict[str, FoldedConstant] = Field(
        default={}, description="The origin of each tensor that pruning computed from the source's tensors."
    )
    removed_blocks: tuple[RemovedBlock, ...] = Field(default=(), description="The blocks that `prune` removed.")
    merged_stem: MergedStem | None = Field(default=None, description="The first layers, if `prune` merged them.")
    merged_branches: tuple[str, ...] = Field(
        default=(), description="The convolutions into which `rewrite` merged parallel branches."
    )
    replaced_activations: dict[str, str] = Field(
        default={}, description="The operator that `rewrite` put in place of each module's activation."
    )

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.parse({**dict(self), **changes})
