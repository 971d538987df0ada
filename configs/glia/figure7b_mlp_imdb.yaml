# Figure 7b: MLPs with and without glia on IMDB, as a bag of words.
model:
  class_path: GliaMLP
  init_args: {activation: sigmoid, lr: 0.001}
data: IMDB
trainer:
  max_epochs: 3
sweep:
  seeds: 5
  test: true
  grid:
    model.hidden: [[5], [10], [16], [32]]
    model.glia: [0, 1]
