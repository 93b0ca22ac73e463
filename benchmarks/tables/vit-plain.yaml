# A small ViT for two epochs of CIFAR-10, with AdamW.
ranks: 1
model: vit_ti16
model_options: {depth: 4, width: 96, heads: 3, patch: 4, grid: 8}
optimizer: adamw
weight_decay: 0.05
decayed: kernels
clip_norm: 1
every_phase: {batch_size: 128, image_size: 32, data_dir: "32", crop_area: 1}
phases:
  - {epoch: [0, 0.4], lr: [0.0001, 0.001]}
  - {epoch: [0.4, 2], lr: [0.001, 0]}
eval: {every_epochs: 0}
