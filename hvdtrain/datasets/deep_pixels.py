"""Scales pixel values (samples) of more than 8 bits down to 8 bits.

Cameras and scanners store 8-bit or 12-bit values in 16 or 32 bits without saying so in the file. The white level is
therefore the lowest of the usual maximum values that covers the brightest sample of the whole data set. With one white
level for all images, a dark frame stays darker than a bright frame.
"""

import numpy as np

WHOLE_WHITES = (255, 4095, 65535)
UNIT_WHITE = 1  # the white level of float images from 0 to 1, whatever other images the data set holds
_OVERSHOOT = 0.1  # resampling leaves floats a little outside their range
_NEARLY_BLACK = 1 / 17


class UnknownRange(ValueError):
    pass


def lowest_white(samples: np.ndarray) -> int:
    """Returns the lowest of the usual white levels that covers these samples."""
    low = samples.min().item()
    high = samples.max().item()
    is_float = samples.dtype.kind == "f"
    whites, slack = ((UNIT_WHITE, *WHOLE_WHITES), _OVERSHOOT) if is_float else (WHOLE_WHITES, 0)
    white = next((white for white in whites if high <= white * (1 + slack)), None)
    # Floats whose maximum is 3 or 10 hold radiance or depth. They are not a dark picture on a scale of 0-255.
    if white is None or low < -slack * white or (is_float and white > 1 and high < white * _NEARLY_BLACK):
        raise UnknownRange(
            f"has samples from {low:g} to {high:g}, so its black and white are unknown; convert it to 8 bits"
        )
    return white


def to_8_bits(samples: np.ndarray, white: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        return (samples * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return (samples.astype(np.uint32) * 256 // (white + 1)).clip(0, 255).astype(np.uint8)
