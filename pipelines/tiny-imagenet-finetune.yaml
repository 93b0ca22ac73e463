# Fine-tunes an ImageNet ResNet-18 on Tiny ImageNet: the new head alone, then everything. A start for your own classes.
ranks: 2
model: resnet18
pretrained: timm/resnet18.a1_in1k
optimizer: adamw
weight_decay: 0.01
label_smoothing: 0.1
every_phase: {batch_size: 32, image_size: 128, data_dir: "64", crop_area: 0.6}
phases:
  - {epoch: [0, 0.25], lr: 5e-3,         lr_method: constant, freeze_backbone: true}
  - {epoch: [0.25, 1], lr: [1e-3, 1e-5], lr_method: cosine}
eval: {crop_fraction: 0.95}
