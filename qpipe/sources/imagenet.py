"""Matches a dataset's class names to the outputs of an ImageNet classifier."""

from collections import defaultdict
from collections.abc import Sequence

CLASS_COUNT = 1000


def match_imagenet_classes(class_names: Sequence[str]) -> tuple[str, ...] | None:
    """Return names for all 1,000 outputs, with each of `class_names` at its index.

    The result is None unless each name is the WordNet id or a name of exactly one class, and no two share a class.
    """
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    output_names = list(info.label_names())
    indices_by_spelling = defaultdict(set)
    for index, synset in enumerate(output_names):
        for spelling in (synset, *info.index_to_description(index, detailed=False).split(",")):
            indices_by_spelling[_normalize_spelling(spelling)].add(index)
    matches = [indices_by_spelling[_normalize_spelling(name)] for name in class_names]
    if any(len(match) != 1 for match in matches) or len(set().union(*matches)) != len(class_names):
        return None
    for name, (index,) in zip(class_names, matches, strict=True):
        output_names[index] = name
    return tuple(output_names)


def _normalize_spelling(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").replace("-", " ").split())
