"""Which layers get a faster kernel on which device."""

import keras

from hvdtrain.cluster.devices import Device
from hvdtrain.engine.kernels.attention import install_fused_attention
from hvdtrain.engine.kernels.cpu_convolutions import install_cpu_convolutions
from hvdtrain.engine.kernels.cpu_transformers import install_cpu_transformer_layers
from hvdtrain.engine.kernels.max_pooling import install_deterministic_pooling


def install_device_kernels(model: keras.Model, device: Device, xla: bool) -> None:
    if not (device.is_gpu or xla):
        install_cpu_convolutions(model)
        install_cpu_transformer_layers(model)
    if xla and device.is_deterministic:
        install_deterministic_pooling(model)
    elif xla and device.is_gpu and not device.is_before_ampere:  # its backward pass is not deterministic
        install_fused_attention(model)
