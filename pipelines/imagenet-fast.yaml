# ResNet-50 in 45 epochs, with the compute of 20 epochs at 224 px. NOT REPRODUCED: nobody has run this table.
# docs/recipes.md gives the evidence for each choice.
ranks: 8
model: resnet50
blur_pool: true
weight_decay: 1e-4
label_smoothing: 0.1
loss_scale: dynamic
every_phase: {batch_size: 256, lr: [1.2, 0], lr_span: [4, 45], flip: alternating}
phases:
  - {epoch: [0, 4],   image_size: 96,  data_dir: "160", lr: [0.01, 1.2], lr_span: none}
  - {epoch: [4, 21],  image_size: 96,  data_dir: "160", randaugment: rand-m2-mstd0.5-inc1}
  - {epoch: [21, 37], image_size: 160, data_dir: "320", randaugment: rand-m4-mstd0.5-inc1}
  - {epoch: [37, 44], image_size: 224, data_dir: "320", randaugment: rand-m6-mstd0.5-inc1}
  - {epoch: [44, 45], image_size: 256, data_dir: "320", crop_area: 0.5, batch_size: 128}
eval: {crop_fraction: 0.875, every_epochs: 5}
