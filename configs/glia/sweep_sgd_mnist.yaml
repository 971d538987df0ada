# Plain SGD at too low a rate, at which glia seem to help. A larger output alone helps more.
model:
  class_path: GliaMLP
  init_args: {hidden: [5], activation: sigmoid}
optimizer:
  class_path: SGD
  init_args: {lr: 0.03}
data: MNIST
trainer:
  max_epochs: 5
sweep:
  seeds: 5
  test: true
  grid:
    - model.glia: [0, 1]
    - model: [MLP]
      model.gain: [4]
