# ResNet-18 from scratch on Tiny ImageNet or a part of it, small enough for a CPU.
ranks: 2
model: resnet18
weight_decay: 5e-4
every_phase: {batch_size: 64, data_dir: "64", crop_area: 0.35}
phases:
  - {epoch: [0, 2],  lr: [0.01, 0.15],   image_size: 32}
  - {epoch: [2, 6],  lr: [0.15, 0.09],   image_size: 32}
  - {epoch: [6, 9],  lr: [0.09, 0.045],  image_size: 48}
  - {epoch: [9, 12], lr: [0.045, 0.001], image_size: 64}
eval: {crop_fraction: 0.9}
