# The cluster smoke test: it needs no data and no GPU. Without --log_dir it writes runs/mlp-synthetic-TIME-npRANKS.
model: mlp
synthetic: {features: 100, train: 20000, validation: 2000}
optimizer: adam
weight_decay: 0
precision: fp32
phases:
  - {epoch: [0, 4], lr: 0.1, lr_method: constant, batch_size: 64}
eval: {batch_size: 500}
