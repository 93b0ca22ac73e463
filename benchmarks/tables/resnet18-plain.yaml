# A plain ResNet-18 for 10 epochs of Imagewoof. AdamW beat Nesterov momentum in shorter runs.
ranks: 1
model: resnet18
optimizer: adamw
weight_decay: 0.05
decayed: kernels
label_smoothing: 0.1
every_phase: {batch_size: 64, image_size: 128, data_dir: "160", crop_area: 0.35}
phases:
  - {epoch: [0, 1], lr: [0.0001, 0.002]}
  - {epoch: [1, 10], lr: [0.002, 0]}
eval: {every_epochs: 0}
