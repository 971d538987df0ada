# The one-turn spirals with three branches.
model: SingleBranch
data: Spirals
trainer:
  max_epochs: 10
sweep:
  seeds: 10
