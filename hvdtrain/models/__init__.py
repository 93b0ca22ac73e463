"""Architectures, made of stock Keras layers only, and pretrained weights for them."""
