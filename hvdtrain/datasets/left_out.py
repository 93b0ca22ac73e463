"""Describes the parts of a source that are not used, with the reason for each."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_SHOWN = 10


@dataclass(frozen=True)
class LeftOut:
    path: str
    images: int  # 0 for labels, columns, and archives that were not opened
    why: str

    def __str__(self) -> str:
        count = f" ({self.images:,} image{'' if self.images == 1 else 's'})" if self.images else ""
        return f"{self.path}{count}: {self.why}"


def left_out_lines(parts: Sequence[LeftOut]) -> list[str]:
    lines = [f"left out: {part}" for part in parts[:_MOST_SHOWN]]
    if rest := parts[_MOST_SHOWN:]:
        lines.append(f"left out: {len(rest):,} more with {sum(p.images for p in rest):,} images, which --json lists")
    return lines
