# Two processes on a CPU, to try a distributed run without GPUs.
trainer: {accelerator: cpu, devices: 2, strategy: ddp}
