# After Alibaba's DAWNBench entry. They report 93.05% top-5 in 21.6 minutes on 8 V100-32G.
# Not yet reproduced by us. The first rate and the momentum curve are unpublished: momentum here mirrors the rate.
ranks: 8
model: resnet50
weight_decay: 1e-4
phases:
  - {epoch: [0, 5],   lr: [0, 1.2],         momentum: [0.96, 0.9],       batch_size: 256, image_size: 96,  data_dir: "160"}
  - {epoch: [5, 12],  lr: [1.2, 0.675],     momentum: [0.9, 0.92625],    batch_size: 256, image_size: 96,  data_dir: "160"}
  - {epoch: [12, 18], lr: [0.675, 0.2251],  momentum: [0.92625, 0.9488], batch_size: 256, image_size: 128, data_dir: "160"}
  - {epoch: [18, 20], lr: [0.2251, 0.0751], momentum: [0.9488, 0.9563],  batch_size: 256, image_size: 224, data_dir: "320"}
  - {epoch: [20, 21], lr: [0.0751, 1e-4],   momentum: [0.9563, 0.96],    batch_size: 128, image_size: 288, data_dir: "320", crop_area: 0.5}
eval: {batch_size: 64, crop: rect, crop_fraction: 0.875}
