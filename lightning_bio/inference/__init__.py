"""Inference with a trained model: predicting for new data, and exporting to ONNX and MLflow."""

from lightning_bio.inference.predictor import Predictor

__all__ = ["Predictor"]
