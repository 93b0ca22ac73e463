"""The order of ImageNet's classes."""

from pathlib import Path


def class_names_for(count: int) -> tuple[str, ...]:
    """For weights that come with no class names. A head of 1,000 is taken for ILSVRC2012's, in sorted wnid order."""
    wnids = tuple(Path(__file__).with_name("imagenet_wnids.txt").read_text().split())
    return wnids if count == len(wnids) else tuple(map(str, range(count)))
