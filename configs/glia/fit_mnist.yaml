# The best network that the paper's search found.
model:
  class_path: GliaMLP
  init_args: {hidden: [18], activation: sigmoid, lr: 0.001, glia: 13, alpha: 0.541, gamma: 0.269, theta: 0.663}
data: MNIST
trainer:
  max_epochs: 5
