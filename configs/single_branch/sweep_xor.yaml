# XOR with two branches.
model:
  class_path: SingleBranch
  init_args: {branches: 2}
data: XOR
trainer:
  max_epochs: 10
sweep:
  seeds: 30
