"""`hvtrain plan`: how a config would be split and scheduled, worked out without any device."""

from hvtrain.cli.plan.command import plan

__all__ = ["plan"]
