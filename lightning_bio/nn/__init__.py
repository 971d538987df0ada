"""The papers' layers, as plain modules for any PyTorch model."""

from lightning_bio.nn.dendritic import DendriticLinear
from lightning_bio.nn.dendritic_conv import DendriticConv2d
from lightning_bio.nn.glia import Glia
from lightning_bio.nn.neurons import ClassicalNeuron, SingleBranchNeuron
from lightning_bio.nn.recurrent import GliaLSTMLayer, GliaRNNLayer
from lightning_bio.nn.retrofit import add_dendrites, add_glia
from lightning_bio.nn.sparse import SparseLinear

__all__ = [
    "ClassicalNeuron",
    "DendriticConv2d",
    "DendriticLinear",
    "Glia",
    "GliaLSTMLayer",
    "GliaRNNLayer",
    "SingleBranchNeuron",
    "SparseLinear",
    "add_dendrites",
    "add_glia",
]
