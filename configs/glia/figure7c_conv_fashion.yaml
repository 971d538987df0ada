# Figure 7c: the CNN and the ResNet with and without glia on Fashion-MNIST.
model:
  class_path: GliaCNN
  init_args: {lr: 0.002, lr_decay: 0.05}
data: FashionMNIST
trainer:
  max_epochs: 5
sweep:
  seeds: 5
  test: true
  grid:
    model: [GliaCNN, GliaResNet]
    model.glia: [0, 1]
