"""Training as Lightning's own tutorials do it: a DataLoader, `self.log` and MLFlowLogger."""

import logging
import os
import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset


def fit_network(
    network: nn.Module,
    dataset: TensorDataset | Subset[tuple[Tensor, ...]],
    train_size: int,
    batch_size: int,
    epoch_count: int,
) -> None:
    """Train `network` on the first `train_size` samples of `dataset`, and validate on the rest."""
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_LOGGING_LEVEL="ERROR")
    import lightning
    from lightning.pytorch.loggers import MLFlowLogger
    from torchmetrics.aggregation import MeanMetric

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network
            self.accuracy = MeanMetric()

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch: list[Tensor]) -> None:
            self.accuracy.update(self.network(batch[0]).argmax(1) == batch[1])
            self.log("accuracy", self.accuracy)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), 1e-3)

    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        max_epochs=epoch_count,
        logger=MLFlowLogger(tracking_uri="sqlite:///stock.db"),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train_loader = DataLoader(Subset(dataset, range(train_size)), batch_size, shuffle=True)
    val_loader = DataLoader(Subset(dataset, range(train_size, len(dataset))), batch_size)
    trainer.fit(Classifier(), train_loader, val_loader)
