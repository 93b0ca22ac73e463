# The same network with Muon, and with half of the patches for three quarters of the steps.
ranks: 1
model: vit_ti16
model_options: {depth: 4, width: 96, heads: 3, patch: 4, grid: 8}
optimizer: muon
weight_decay: 0.05
decayed: kernels
clip_norm: 1
every_phase: {batch_size: 128, image_size: 32, data_dir: "32", crop_area: 1}
phases:
  - {epoch: [0, 0.2], lr: [0.0012, 0.012], patch_dropout: 0.5}
  - {epoch: [0.2, 0.75], lr: [0.012, 0.004], patch_dropout: 0.5}
  - {epoch: [0.75, 1], lr: [0.004, 0]}
eval: {every_epochs: 0}
