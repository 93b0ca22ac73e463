"""Brings samples of more than 8 bits down to 8.

Cameras and scanners put 8 or 12 bits in 16 or 32 without the file saying so. White is therefore the lowest usual limit
that holds the brightest sample of the whole data set, so that a dark frame stays darker than a bright one.
"""

import numpy as np

WHOLE_WHITES = (255, 4095, 65535)
UNIT_WHITE = 1  # of floats from 0 to 1, whatever else the set holds
_OVERSHOOT = 0.1  # resampling leaves floats a little outside their range
_NEARLY_BLACK = 1 / 17


class UnknownRange(ValueError):
    pass


def lowest_white(samples: np.ndarray) -> int:
    """The lowest usual limit that holds these samples."""
    low = samples.min().item()
    high = samples.max().item()
    is_float = samples.dtype.kind == "f"
    whites, slack = ((UNIT_WHITE, *WHOLE_WHITES), _OVERSHOOT) if is_float else (WHOLE_WHITES, 0)
    white = next((white for white in whites if high <= white * (1 + slack)), None)
    # Floats that end at 3 or 10 are radiance or depth, not a dark picture on 0-255.
    if white is None or low < -slack * white or (is_float and white > 1 and high < white * _NEARLY_BLACK):
        raise UnknownRange(
            f"has samples from {low:g} to {high:g}, so its black and white are unknown; convert it to 8 bits"
        )
    return white


def to_8_bits(samples: np.ndarray, white: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        return (samples * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return (samples.astype(np.uint32) * 256 // (white + 1)).clip(0, 255).astype(np.uint8)
