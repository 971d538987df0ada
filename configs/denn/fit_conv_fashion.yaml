# A dendritic convolutional network on Fashion-MNIST.
model:
  class_path: DendriticCNN
  init_args: {channels: [16, 32], hidden: [128], branches: 2, dropout: 0.2, lr: 0.002, lr_decay: 0.05}
data: FashionMNIST
trainer:
  max_epochs: 8
