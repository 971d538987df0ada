# The paper's grid of widths and branches, with its two baselines, on CIFAR-10.
model:
  class_path: DENN
  init_args: {init: denn, lr: 0.01, lr_decay: 0.001}
data:
  class_path: CIFAR10
  init_args: {batch_size: 100, scaling: sample}
trainer:
  max_epochs: 100
sweep:
  grid:
    - model.hidden: &widths [[64, 64], [128, 128], [256, 256], [512, 512]]
      model.branches: [2, 4, 8, 16, 32, 64, 128]
    - model: [MLP]
      model.hidden: *widths
      model.activation: [relu]
      model.norm: [batch, layer]
