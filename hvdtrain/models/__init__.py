"""Model architectures, which use only stock Keras layers, and the loading of pretrained weights for them."""
