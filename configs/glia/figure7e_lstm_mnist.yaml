# Figure 7e: an LSTM with and without glia that reads MNIST row by row.
model:
  class_path: GliaLSTM
  init_args: {hidden: 128, lr: 0.003, lr_decay: 0.1}
data: MNIST
trainer:
  max_epochs: 5
sweep:
  seeds: 5
  test: true
  grid:
    model.glia: [0, 1]
