# The same network with the methods that converge sooner.
ranks: 1
model: resnet18
model_options: {whitening: true, zero_init_residual: false}
optimizer: muon
weight_decay: 0.05
decayed: kernels
label_smoothing: 0.1
every_phase: {batch_size: 128, data_dir: "160", crop_area: 0.35, flip: alternating, lr: [0.008, 0], lr_span: [0, 5]}
phases:
  - {epoch: [0, 2.2], image_size: 64}
  - {epoch: [2.2, 3.8], image_size: 96}
  - {epoch: [3.8, 5], image_size: 128}
eval: {every_epochs: 0}
