# What `hvdtrain demo` trains: a small fastnet on Fashion-MNIST.
ranks: 2
model: fastnet
model_options: {widths: [32, 64]}
optimizer: muon
momentum: 0.8
weight_decay: 0.1
decayed: kernels
label_smoothing: 0.2
mean: 73
std: 90
every_phase: {batch_size: 64, data_dir: "28", crop_area: 1, flip: alternating}
phases:
  - {epoch: [0, 2], lr: [0.03, 0.015], image_size: 28}
  - {epoch: [2, 4], lr: [0.015, 0],    image_size: 40}
eval: {batch_size: 250, crop_fraction: 1}
