"""Rescales a `mean` and `std` written on 0-1, as in torchvision and timm, to the 0-255 scale that tables use."""

from hvdtrain.strategy.table import Table


def rescaled_statistics(table: Table) -> dict[str, tuple[float, ...]]:
    """Returns whichever of `mean` and `std` are written on 0-1, times 255. `mean: 0` with `std: 1` is not rescaled."""
    written: dict[str, tuple[float, ...]] = {}
    if isinstance(table.mean, tuple) and all(0 <= it < 1 for it in table.mean) and any(table.mean):
        written["mean"] = table.mean
    if table.std and (max(table.std) < 1 or (written and max(table.std) == 1)):
        written["std"] = table.std
    return {key: tuple(round(255 * it, 9) for it in values) for key, values in written.items()}


def rescaling_notice(table: Table) -> str | None:
    if not (rescaled := rescaled_statistics(table)):
        return None
    listed = " and ".join(f"{key} ({', '.join(f'{it:g}' for it in values)})" for key, values in rescaled.items())
    return f"{table.place(next(iter(rescaled)))}: values on 0-1 are read as {listed}, since pixels are on 0-255."
