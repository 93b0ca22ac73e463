"""Data augmentation: random crops, effects on single images, and mixup and CutMix on pairs of images."""
