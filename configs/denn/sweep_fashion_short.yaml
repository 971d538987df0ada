# The narrowest networks for 20 epochs: the table in docs/dendrites.md.
model:
  class_path: DENN
  init_args: {init: denn, lr: 0.01, lr_decay: 0.001}
data:
  class_path: FashionMNIST
  init_args: {batch_size: 100, scaling: sample, val_split: last}
trainer:
  max_epochs: 20
sweep:
  grid:
    - model.hidden: &widths [[64, 64]]
      model.branches: [2, 4, 8, 16, 32, 64]
    - model: [MLP]
      model.hidden: *widths
      model.activation: [relu]
      model.norm: [batch, layer]
