# A first search: evolve glia MLPs on the digits that ship with scikit-learn.
model:
  class_path: GliaMLP
  init_args:
    activation: sigmoid
    lr: 0.01
data: Digits
trainer:
  max_epochs: 15
search:
  population: 20
  generations: 5
  space:
    model.alpha: {low: 0.0, high: 1.0}
    model.gamma: {low: 0.0, high: 1.0}
    model.theta: {low: 0.0, high: 1.0}
    model.hidden: {low: 5, high: 32, layers: {low: 1, high: 3}}
    model.glia: {low: 0, high: 15}
