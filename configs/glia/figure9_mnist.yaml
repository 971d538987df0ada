# Figure 9: glia against as many more neurons, on MNIST.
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
    - {model.hidden: [[10], [30, 15]], model.glia: [1]}
    - {model.hidden: [[10, 10], [30, 30, 15, 15]], model.glia: [0]}
