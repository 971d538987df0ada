# The same with the paper's plain swarm: every particle follows the best, on the bare error.
model:
  class_path: SingleBranch
  init_args: {particles: 60, iterations: 100, neighbourhood: global, bound: 6, start: uniform, smoothing: 0}
data: Spirals
trainer:
  max_epochs: 10
sweep:
  seeds: 10
