# Figure 7f: an LSTM with and without glia on IMDB.
model:
  class_path: GliaLSTM
  init_args: {hidden: 32, lr: 0.003, lr_decay: 0.1}
data:
  class_path: IMDB
  init_args: {representation: tokens}
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
sweep:
  seeds: 5
  test: true
  grid:
    model.glia: [0, 1]
