model: tests.user_models:small
phases:
  - {epoch: [0, 8], lr: [0.1, 0.01], batch_size: 6, image_size: 12, data_dir: "256"}
