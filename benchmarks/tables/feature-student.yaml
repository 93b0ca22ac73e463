# A student of ConvNeXt-Atto's features, for Imagewoof with a tenth of its labels.
task: distill_features
teacher: timm/convnext_atto.d2_in1k
teacher_size: 160
teacher_crops: 1
ranks: 1
model: fastnet
model_options: {widths: [32, 64, 128, 256]}
optimizer: muon
momentum: 0.8
weight_decay: 0.05
decayed: kernels
every_phase: {batch_size: 128, crop_area: 1, zoom: 0.15, flip: alternating, lr: [0.03, 0], lr_span: [0, 14.5]}
phases:
  - {epoch: [0, 6.5], image_size: 64}
  - {epoch: [6.5, 11.5], image_size: 96}
  - {epoch: [11.5, 14.5], image_size: 128}
eval: {every_epochs: 0}
