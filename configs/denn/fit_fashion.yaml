# One dendritic network, with the authors' initial weights, schedule and preprocessing.
model:
  class_path: DENN
  init_args: {hidden: [64, 64], branches: 8, init: denn, lr: 0.01, lr_decay: 0.001}
data:
  class_path: FashionMNIST
  init_args: {batch_size: 100, scaling: sample, val_split: last}
trainer:
  max_epochs: 100
