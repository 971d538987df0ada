# All GPUs of one machine. Give it after a model's config: fit --config A --config this.
trainer: {accelerator: gpu, devices: auto, strategy: ddp, sync_batchnorm: true}
