"""The keys that say how a run executes, whatever it trains."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hvtrain.config.schema import Count, Positive, Settings
from hvtrain.pipeline.schedule import SCHEDULES

Schedule = Literal[*SCHEDULES]  # type: ignore[valid-type]


class Execution(Settings):
    """A resumed run may change any of these."""

    pipeline_stages: Annotated[Count, Field(le=1024)] = 1
    pipeline_microbatches: Count | None = None
    pipeline_schedule: Schedule | None = None
    pipeline_split: list[str] | None = None
    pipeline_recompute: bool = False
    trace: Literal["off", "stage", "module"] = "stage"
    on_fault: Literal["raise", "skip"] = "raise"
    timeout: Positive = 600
    save_every: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _split_implies_stages(cls, values: dict[str, Any]) -> dict[str, Any]:
        split = values.get("pipeline_split")
        if isinstance(split, list) and values.get("pipeline_schedule") != "interleaved":
            return {"pipeline_stages": len(split) + 1} | values
        return values

    @property
    def chosen_timeout(self) -> float | None:
        """Settings are written out with their defaults, so the default counts as no choice."""
        if self.timeout == Execution.model_fields["timeout"].default:
            return None
        return self.timeout
