# Tuned for a budget of 0:20:00 on 1 rank(s), each with 2 CPU core(s), and 18 images of 3 classes.
# Predicted time: 0:00:02 for 200 steps, start-up included.
#
#   size  batch  images/s  memory   compiling
#     12      8     1,173   0.9 GB      0.7 s
#
# A fixed size of 12 px is best here: no smaller size is a candidate.
# The highest rate, 0.05, was given.
ranks: 1  # the global batch is ranks x batch_size, however many ranks run
model: tests.user_models:small
optimizer: adamw
weight_decay: 0.05
label_smoothing: 0.1
pretrained: none
precision: fp32
every_phase:
  batch_size: 8  # per rank; it grows with the images that the run sees
  crop_area: 0.4  # the least of an image that a crop keeps; the longer the run, the less
phases:
  - {epoch: [0.0, 20.0], lr: [0.005, 0.05], image_size: 12, data_dir: '256', randaugment: {magnitude: 9}}
  - {epoch: [20.0, 100.0], lr: [0.05, 0.0], image_size: 12, data_dir: '256', randaugment: {magnitude: 9}}
eval: {crop: center, crop_fraction: 0.875, every_epochs: 0.0}
