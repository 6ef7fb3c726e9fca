"""The file that holds a meta-trained PEARL agent, from which fine-tuning starts."""

from pathlib import Path

from torch import nn

from mpirl.policy.policy import Policy
from mpirl.storage.file_format import FileFormat

PEARL_MODEL = "pearl_model.pt"
PEARL_MODEL_FILE = FileFormat("mpirl PEARL model", version=1)


def save_pearl_model(folder: Path, policy: Policy, critics: nn.Module) -> None:
    """Write a PEARL agent's policy, with its context encoder, and its critics to a run folder."""
    weights = {name: values.cpu() for name, values in critics.state_dict().items()}
    PEARL_MODEL_FILE.write(folder / PEARL_MODEL, {"policy": policy.snapshot(), "critics": weights})
