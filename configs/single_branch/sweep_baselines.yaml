# The single-branch neuron against the classical dendritic neuron, trained both ways.
model: SingleBranch
data: Spirals
trainer:
  max_epochs: 10
sweep:
  seeds: 5
  test: true
  grid:
    - model: [SingleBranch]
    - {model: [DNM], model.method: [swarm]}
    - {model: [DNM], model.method: [gradient], trainer.max_epochs: [500]}
