# Figure 7a: MLPs with and without glia on MNIST.
model:
  class_path: GliaMLP
  init_args: {activation: sigmoid, lr: 0.001}
data: MNIST
trainer:
  max_epochs: 10
sweep:
  seeds: 5
  test: true
  grid:
    model.hidden: [[5], [10], [15], [30]]
    model.glia: [0, 1]
