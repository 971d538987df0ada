# Chavlis and Poirazi's recipe on Fashion-MNIST, with the last weights tested.
model:
  class_path: DANN
  init_args: {hidden: [128], dendrites: 8, lr: 0.001}
data:
  class_path: FashionMNIST
  init_args: {val_size: 6000, val_split: last}
trainer:
  max_epochs: 25
sweep:
  seeds: 5
  test: true
  grid:
    model.sampling: [random, local]
