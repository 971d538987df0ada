# Do glia help small networks? With no glia the network is exactly the plain one.
model: GliaMLP
data: Digits
sweep:
  seeds: 5
  grid:
    model.hidden: [[5], [10], [15]]
    model.glia: [0, 1, 10]
