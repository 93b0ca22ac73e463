ranks: 2
model: resnet8
weight_decay: 5e-4
every_phase: {batch_size: 64, data_dir: "64", crop_area: 0.5}
phases:
  - {epoch: [0, 1],   lr: [0.02, 0.2],      image_size: 12}
  - {epoch: [1, 8],   lr: [0.2, 0.1181],    image_size: 12}
  - {epoch: [8, 14],  lr: [0.1181, 0.0478], image_size: 16}
  - {epoch: [14, 18], lr: [0.0478, 0.001],  image_size: 24}
eval: {crop_fraction: 0.9, every_epochs: 0.5, batch_size: 250}
