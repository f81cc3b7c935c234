"""Sample from, score with and train language models on Tonic's kernels."""

from .abi import TonicError
from .model import Message, Model, Prompt, Reply, Trainer
from .run import Outcome, RewardFunction, train

__all__ = [
    "Message",
    "Model",
    "Outcome",
    "Prompt",
    "Reply",
    "RewardFunction",
    "TonicError",
    "Trainer",
    "train",
]
