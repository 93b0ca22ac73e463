# The fixed-size baseline that papers compare with: rate 0.1 for a global batch of 256, scaled with the ranks that run.
# Not yet reproduced by us.
ranks: 8
scale: linear
model: resnet50
weight_decay: 1e-4
every_phase: {batch_size: 32, image_size: 224, data_dir: "320"}
phases:
  - {epoch: [0, 5],   lr: [0, 0.1], lr_method: linear}
  - {epoch: [5, 30],  lr: 0.1,      lr_method: constant}
  - {epoch: [30, 60], lr: 0.01,     lr_method: constant}
  - {epoch: [60, 80], lr: 0.001,    lr_method: constant}
  - {epoch: [80, 90], lr: 0.0001,   lr_method: constant}
eval: {crop: center, crop_fraction: 0.875}
