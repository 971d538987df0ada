# Figure 7d: an RNN with and without glia that writes dinosaur names.
model:
  class_path: GliaRNN
  init_args: {lr: 0.003}
data: Dinosaurs
trainer:
  max_epochs: 25
sweep:
  seeds: 5
  test: true
  grid:
    model.glia: [0, 1]
