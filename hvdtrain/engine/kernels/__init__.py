"""Faster kernels for stock Keras layers, and the choice of kernels for each device."""

import math

import keras

from hvdtrain.cluster.devices import Device
from hvdtrain.engine.kernels.attention import install_fused_attention
from hvdtrain.engine.kernels.batch_norm import Allreduce, install_batch_norm
from hvdtrain.engine.kernels.cpu_convolutions import install_cpu_convolutions
from hvdtrain.engine.kernels.cpu_transformers import install_cpu_transformer_layers
from hvdtrain.engine.kernels.max_pooling import install_pooling
from hvdtrain.engine.kernels.relu import install_lean_relus
from hvdtrain.models.resnet import RESNETS


def install(
    model: keras.Model, name: str, device: Device | None = None, xla: bool = False, synchronise: Allreduce | None = None
) -> None:
    """Replaces the `call` of the model's layers in place. Without a device, only batch norm layers are changed.

    `name` is the model's name. `synchronise` sums batch norm's statistics over the ranks."""
    if device:
        _install_device_kernels(model, device, xla)
    install_batch_norm(model, synchronise, fuse_inference=name in RESNETS)


def _install_device_kernels(model: keras.Model, device: Device, xla: bool) -> None:
    if not (device.is_gpu or xla):
        install_cpu_convolutions(model)
        install_cpu_transformer_layers(model)
    if not xla:
        return
    install_lean_relus(model)
    install_pooling(model, largest_window=math.inf if device.is_deterministic else 9)
    # The fused attention kernel's gradient is not deterministic.
    if device.is_gpu and not (device.is_before_ampere or device.is_deterministic):
        install_fused_attention(model)
