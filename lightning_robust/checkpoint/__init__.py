"""What a checkpoint records, and reading and writing one outside a Trainer. Nothing here is public."""

from lightning_robust.checkpoint._arguments import TRAINING_ONLY_ARGUMENTS as TRAINING_ONLY_ARGUMENTS
from lightning_robust.checkpoint._files import read_checkpoint as read_checkpoint
from lightning_robust.checkpoint._files import write_checkpoint as write_checkpoint
from lightning_robust.checkpoint._record import DATA_SETTINGS_KEY as DATA_SETTINGS_KEY
from lightning_robust.checkpoint._record import RECORD_KEY as RECORD_KEY
from lightning_robust.checkpoint._record import RunRecord as RunRecord
from lightning_robust.checkpoint._record import read_record as read_record

__all__: list[str] = []
