"""`hvtrain doctor`: find what is wrong with a machine or a job before training does."""

from hvtrain.cli.doctor.command import doctor

__all__ = ["doctor"]
