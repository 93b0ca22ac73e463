# ResNet-50 on CIFAR-10, enlarged to 224 px. The rate is 1e-3 times the ranks that run.
ranks: 1
scale: linear
seed: 42
model: resnet50
mean: data
std: 255
optimizer: adam
weight_decay: 0
xla: true
phases:
  - {epoch: [0, 5], lr: 1e-3, lr_method: constant, batch_size: 128, image_size: 224, data_dir: "32", crop_area: 1, flip: false}
eval: {crop_fraction: 1, every_epochs: 0}
