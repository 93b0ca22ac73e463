# What `hvdtrain demo` trains: a small ResNet on Fashion-MNIST, at 20 px and then 28.
ranks: 2
model: resnet8
weight_decay: 5e-4
mean: 73
std: 90
every_phase: {batch_size: 64, data_dir: "28"}
phases:
  - {epoch: [0, 0.5], lr: [0.02, 0.2],  image_size: 20, crop_area: 0.85, crop_aspect: [0.9, 1.1]}
  - {epoch: [0.5, 2], lr: [0.2, 0.12],  image_size: 20, crop_area: 0.85, crop_aspect: [0.9, 1.1]}
  - {epoch: [2, 4],   lr: [0.12, 0.001], image_size: 28, crop_area: 1}
eval: {batch_size: 250, crop_fraction: 1}
