"""Run the benchmarks, print their table, and write it to results.json."""

import argparse
import json
import os
import platform
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.checkpoints import checkpoint_measures
from benchmarks.growth import growth, modelled_bubbles
from benchmarks.llama import peak_memory
from benchmarks.measures import RACES, Measure, memory_measures
from benchmarks.proof import proof_measures
from benchmarks.race import race
from benchmarks.uniter import footprint

PARTS = [*RACES, "memory", "checkpoints", "growth", "proof"]


def main() -> None:
    arguments = _parse_arguments()
    results: dict[str, Any] = {"machine": _machine(arguments.device), "measures": [], "seconds": {}}
    for name in (name for name in RACES if name in arguments.only):
        print(f"racing: {name}", file=sys.stderr, flush=True)
        contenders, rounds, steps, measures, tolerance = RACES[name]
        seconds = race(contenders, arguments.device, arguments.rounds or rounds, steps, tolerance)
        results["seconds"][name] = seconds
        results["measures"] += [_summary(measure) for measure in measures(seconds)]
    if "uniter" in arguments.only and arguments.device == "cuda":
        results["footprint"] = footprint(arguments.device)
    if "memory" in arguments.only:
        results["peak_memory"] = peaks = peak_memory(arguments.device)
        results["measures"] += map(_summary, memory_measures(peaks))
    if "checkpoints" in arguments.only:
        results["measures"] += map(_summary, checkpoint_measures(arguments.device))
    if "proof" in arguments.only:
        results["measures"] += map(_summary, proof_measures(arguments.device))
    if "growth" in arguments.only:
        results |= {"growth": growth(arguments.device), "modelled_bubble": modelled_bubbles()}
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    _print(results)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, help="in place of each race's own number")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results.json"))
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("--rounds must be 2 or more, to give a spread")
    ranks = max((c.ranks for n in arguments.only if n in RACES for c in RACES[n][0]), default=1)
    if arguments.device == "cuda" and torch.cuda.device_count() < ranks:
        parser.error(f"these races need {ranks} GPU(s); loop, gpt2 and uniter need one")
    if "finetune-zero2" in arguments.only and find_spec("deepspeed") is None:
        print("leaving out finetune-zero2, which needs: pip install deepspeed", file=sys.stderr)
        arguments.only = [name for name in arguments.only if name != "finetune-zero2"]
    return arguments


def _machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    return {"device": name, "cores": os.cpu_count(), "torch": torch.__version__}


def _summary(measure: Measure) -> dict[str, Any]:
    low, median, high = statistics.quantiles(measure.ratios, method="inclusive")
    met = None
    if measure.target is not None:
        met = median >= measure.target if measure.higher_is_better else median <= measure.target
    return measure._asdict() | {"median": median, "quartiles": [low, high], "met": met}


def _print(results: dict[str, Any]) -> None:
    times = Table("Race", "Contender", "Median ms a step")
    for name, seconds in results["seconds"].items():
        for contender, rounds in seconds.items():
            times.add_row(name, contender, f"{1000 * statistics.median(rounds):.1f}")
    ratios = Table("Measure", "Against", "Median ratio", "Quartiles", "Target", "Met")
    for row in results["measures"]:
        limit = f"{'>=' if row['higher_is_better'] else '<='} {row['target'] or 0:.3g}"
        verdict = ["", ""] if row["met"] is None else [limit, "yes" if row["met"] else "no"]
        spread = "{:.3f} to {:.3f}".format(*row["quartiles"])
        ratios.add_row(row["name"], row["against"], f"{row['median']:.3f}", spread, *verdict)
    tenfold = Table("Ten times the", "Cost", "Before", "After", "Ratio")
    for name, costs in results.get("growth", {}).items():
        for cost, (before, after) in costs.items():
            tenfold.add_row(name, cost, f"{before:.3g}", f"{after:.3g}", f"{after / before:.1f}")
    bubbles = Table("Devices", "Idle share, by the cost model and not measured")
    for devices, shares in results.get("modelled_bubble", {}).items():
        bubbles.add_row(str(devices), ", ".join(f"{n} {share:.1%}" for n, share in shares.items()))
    update = Table("A UNITER update", "Operations", "Launches", "Peak MiB")
    for name, costs in results.get("footprint", {}).items():
        update.add_row(name, *(f"{cost:,.0f}" for cost in costs.values()))
    for table in (times, update, tenfold, bubbles, ratios):
        if table.rows:
            Console(width=120).print(table)


if __name__ == "__main__":
    main()
