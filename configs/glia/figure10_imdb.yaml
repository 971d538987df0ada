# Figure 10: the ratio of glia to neurons, on IMDB.
model:
  class_path: GliaMLP
  init_args: {hidden: [15], activation: sigmoid, lr: 0.001}
data: IMDB
trainer:
  max_epochs: 3
sweep:
  seeds: 5
  test: true
  grid:
    model.glia: [0, 1, 2, 5, 10, 15, 20]
