# Two machines of four GPUs each, under torchrun or SLURM.
trainer: {accelerator: gpu, devices: 4, num_nodes: 2, strategy: ddp, sync_batchnorm: true}
