# The convolutional genome: stages, their channels, and plain or residual connections.
model: GliaCNN
data: FashionMNIST
trainer:
  max_epochs: 2
search:
  population: 20
  generations: 20
  space:
    model: [GliaCNN, GliaResNet]
    model.channels: {low: 4, high: 32, layers: {low: 1, high: 3}}
    model.alpha: {low: 0.0, high: 1.0}
    model.gamma: {low: 0.0, high: 1.0}
    model.theta: {low: 0.0, high: 1.0}
    model.glia: {low: 0, high: 15, per_neuron: true}
