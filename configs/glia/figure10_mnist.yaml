# Figure 10: the ratio of glia to neurons, on MNIST.
model:
  class_path: GliaMLP
  init_args: {hidden: [15], activation: sigmoid, lr: 0.001}
data: MNIST
trainer:
  max_epochs: 10
sweep:
  seeds: 5
  test: true
  grid:
    model.glia: [0, 1, 2, 5, 10, 15, 20]
