ranks: 2
model: resnet8
weight_decay: 5e-4
every_phase: {batch_size: 64, data_dir: "64", crop_area: 0.5}
phases:
  - {epoch: [0, 1],  lr: [0.02, 0.2],  image_size: 20}
  - {epoch: [1, 16], lr: [0.2, 0.001], image_size: 20}
eval: {crop_fraction: 0.9, every_epochs: 0.5, batch_size: 250}
