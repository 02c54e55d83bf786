"""The classes and functions that recipes are written with."""

from torchtune_neuron.checkpoint.hf_checkpointer import FullModelHFCheckpointer, ModelType
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.objectives import token_loss
from torchtune_neuron.engine.step import Step
from torchtune_neuron.training.preference import reference_log_probs
from torchtune_neuron.training.recipe import launch
from torchtune_neuron.training.rl.rollout import Rollout
from torchtune_neuron.training.rl.rollouts import Rollouts
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.student_rollouts import StudentRollouts
from torchtune_neuron.training.trainer import Trainer

__all__ = [
    "Engine",
    "FullModelHFCheckpointer",
    "ModelType",
    "Rollout",
    "Rollouts",
    "Run",
    "Step",
    "StudentRollouts",
    "Trainer",
    "launch",
    "reference_log_probs",
    "token_loss",
]
