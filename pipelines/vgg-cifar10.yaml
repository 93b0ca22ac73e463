# VGG-16 on CIFAR-10, enlarged to 224 px. Add `--pretrained keras` to start from ImageNet weights.
model: VGG16
optimizer: adam
weight_decay: 0
phases:
  - {epoch: [0, 20], lr: 1e-4, lr_method: constant, batch_size: 32, image_size: 224, data_dir: "32", crop_area: 1}
eval: {batch_size: 32, crop_fraction: 1}
