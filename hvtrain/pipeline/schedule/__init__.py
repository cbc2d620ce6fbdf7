"""Schedules as data. A module of this package that defines `SCHEDULE` adds one."""

from hvtrain.discovery import collect
from hvtrain.pipeline.schedule.actions import Schedule

SCHEDULES: dict[str, Schedule] = {found.name: found for found in collect(__name__, "SCHEDULE")}
