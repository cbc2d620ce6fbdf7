"""`hvtrain report`: a run's fault reports, as a verdict and one HTML page."""

from hvtrain.cli.report.command import report

__all__ = ["report"]
