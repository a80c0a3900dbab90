"""Opens whatever `init_checkpoint` names."""

from meshlm.config.inheritance import Checkpoint, from_model_folder, model_folder_of


def open_checkpoint(source: str) -> Checkpoint:
    return from_model_folder(*model_folder_of(source))
