"""LightningModules. They take their input shape and class count from the data."""

from lightning_bio.models.branched import DNM, SingleBranch
from lightning_bio.models.classifier import Classifier
from lightning_bio.models.convolutional import DendriticCNN, GliaCNN, GliaResNet
from lightning_bio.models.denn import DANN, DENN
from lightning_bio.models.mlp import MLP, GliaMLP, Maxout
from lightning_bio.models.recurrent import GliaLSTM, GliaRNN
from lightning_bio.train.base_population import MemberData
from lightning_bio.train.population import Population
from lightning_bio.train.supervised import Supervised
from lightning_bio.train.swarms import Swarms

__all__ = [
    "DANN",
    "DENN",
    "DNM",
    "MLP",
    "Classifier",
    "DendriticCNN",
    "GliaCNN",
    "GliaLSTM",
    "GliaMLP",
    "GliaRNN",
    "GliaResNet",
    "Maxout",
    "MemberData",
    "Population",
    "SingleBranch",
    "Supervised",
    "Swarms",
]
