# CIFAR-10 on one GPU, aiming at 93% top-1. It scales up what won on CPUs, and has not run on a GPU.
# Prepare the data with `--sizes 32`. It then stays on the GPU, which cuts and enlarges the crops itself.
ranks: 1
model: fastnet
model_options: {widths: [64, 256, 256]}
optimizer: muon
momentum: 0.8
weight_decay: 0.04
decayed: kernels
label_smoothing: 0.2
loss_scale: dynamic
every_phase: {batch_size: 512, data_dir: "32", crop_area: 0.6, crop_aspect: [1, 1], flip: alternating}
phases:
  - {epoch: [0, 8],   lr: [0.05, 0.03],  image_size: 32}
  - {epoch: [8, 12],  lr: [0.03, 0.02],  image_size: 48}
  - {epoch: [12, 20], lr: [0.02, 0],     image_size: 64}
eval: {batch_size: 1000, crop_fraction: 0.95, every_epochs: 2}
