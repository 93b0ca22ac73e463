# A student of ConvNeXt-Atto's features, for Imagewoof with a tenth of its labels.
task: distill_features
teacher: timm/convnext_atto.d2_in1k
teacher_size: 160
teacher_crops: 1
ranks: 1
model: fastnet
model_options: {widths: [32, 64, 128]}
optimizer: muon
momentum: 0.8
weight_decay: 0.05
decayed: kernels
every_phase: {batch_size: 128, crop_area: 1, lr: [0.02, 0], lr_span: [0, 24], flip: alternating}
phases:
  - {epoch: [0, 17], image_size: 64}
  - {epoch: [17, 24], image_size: 96}
eval: {every_epochs: 0}
