"""A fine-tune's output folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvtrain.checkpoint.run_folder import list_checkpoints
from hvtrain.finetune.options import FinetuneOptions, FinetuneRuntime
from hvtrain.monitoring.record import RecordedFolder, changed_settings

# A file may move. Its examples are compared, by their digest.
_MAY_CHANGE = {*FinetuneRuntime.known_keys(), "output_dir", "train_file", "val_file"}

Digests = Mapping[str, str | None]


class RunFolder(RecordedFolder):
    def __init__(self, options: FinetuneOptions) -> None:
        assert options.output_dir is not None
        super().__init__(Path(options.output_dir))
        self._options = options
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"

    def has_trained(self) -> bool:
        return bool(list_checkpoints(self.path)) or self.model.exists()

    def require_usable(self, digests: Digests) -> None:
        """It must be this same run's, or hold nothing that would be lost."""
        earlier = self.earlier_settings()
        if earlier is None or ("pretrained_model" in earlier and not self.has_trained()):
            return
        changes = changed_settings(earlier, self._options.as_json(), _MAY_CHANGE)
        if not changes:  # since max_length, for one, changes the examples too
            then = self.record().get("data", {})
            changes = [
                f"{key} gives other examples than it did"
                for key, digest in digests.items()
                if then.get(key) != digest
            ]
        self.refuse_changes(changes)

    def start(self, digests: Digests, layout: Mapping[str, Any]) -> None:
        self.lock()
        self.require_usable(digests)  # again, since another job may have begun in the meantime
        self.write_settings(self._options.as_json())
        if not self.has_trained():
            self.update(validations={}, finished=False)
        self.update(data=digests, **layout)
