# The same search with the paper's own genetic algorithm: raw roulette, no elites and no pruning.
model:
  class_path: GliaMLP
  init_args: {activation: sigmoid, lr: 0.001}
data: MNIST
trainer:
  max_epochs: 5
search:
  population: 20
  generations: 20
  sampler:
    class_path: GeneticSampler
    init_args: {crossover_prob: 0.5, mutation_prob: 0.01, elites: 0, scaling: none}
  pruner: NopPruner
  space:
    model.alpha: {low: 0.0, high: 1.0}
    model.gamma: {low: 0.0, high: 1.0}
    model.theta: {low: 0.0, high: 1.0}
    model.hidden: {low: 5, high: 32, layers: {low: 1, high: 3}}
    model.glia: {low: 0, high: 15, per_neuron: true}
