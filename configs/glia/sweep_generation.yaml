# One generation's worth of work: the job that scripts/benchmark.py times.
model:
  class_path: GliaMLP
  init_args: {activation: sigmoid, lr: 0.001}
data:
  class_path: MNIST
  init_args: {val_split: last}
trainer:
  max_epochs: 10
sweep:
  grid:
    model.hidden: [[5], [6], [8], [9], [11], [12], [14], [15], [16], [18],
                   [19], [21], [22], [23], [25], [26], [28], [29], [31], [32]]
