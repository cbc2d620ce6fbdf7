"""The public face of a split model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from hvtrain.devices.choose import DeviceName
from hvtrain.errors import InputError, TrainingFault, require_count
from hvtrain.job import current_job
from hvtrain.pipeline.batches import Microbatch
from hvtrain.pipeline.export import save_model
from hvtrain.pipeline.generation.generate import Generation
from hvtrain.pipeline.options import PipelineOptions, plan_split
from hvtrain.pipeline.outputs import Outputs
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.pretrained import Needs, load_model
from hvtrain.pipeline.proof.prover import Batching, Prover
from hvtrain.pipeline.whole_model import Source
from hvtrain.tensor_parallel.in_step import common_seed
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readout
from hvtrain.trace.transfer_report import transfer_report


class Pipeline:
    """A model split into stages. With one rank per stage, every rank makes one.

    Args:
        model: Any module. It is moved to the devices, not copied.
        devices: All CUDA or all "cpu". By default this rank's share of the GPUs, else the CPU.
        split: Names of the modules that begin the stages after the first. By default, balanced.
        microbatches: How many pieces a batch is cut into. By default twice a replica's devices;
            more for very many tokens; or one if the proof finds that the pieces would not add up.
        schedule: "1f1b", "gpipe", "interleaved", "zero-bubble" or "zbv". By default
            "zero-bubble" where the model and the memory suit it, and otherwise "1f1b".
        recompute: True, or the stages that recompute their activations in the backward pass.
        stages: How many devices a replica spans, in place of naming `devices`.
        balance: "work", "parameters", or "time", which needs `sample`.
        sample: The inputs of a typical batch, on which to measure work and memory.
        memory_limit: Bytes a device, for the balance. By default it goes by the cards' memory.
        through_host: Pairs of stages whose transfers go by way of the host.
        prove: Whether to show, now and then, that the split model computes what the whole does.
    """

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[DeviceName] | None = None,
        split: Sequence[str] | None = None,
        microbatches: int | None = None,
        schedule: str | None = None,
        recompute: bool | Sequence[int] = False,
        *,
        stages: int | None = None,
        balance: str = "work",
        sample: Any = None,
        memory_limit: float | None = None,
        through_host: Sequence[tuple[int, int]] = (),
        prove: bool = True,
    ) -> None:
        options = PipelineOptions(
            devices=devices,
            split=split,
            microbatches=microbatches,
            schedule=schedule,
            recompute=recompute,
            stages=stages,
            balance=balance,
            sample=sample,
            memory_limit=memory_limit,
            through_host=through_host,
            prove=prove,
        )
        if not isinstance(prove, bool):
            raise InputError(f"prove={prove!r} must be True or False.")
        plan = plan_split(model, options)
        # These three are for hvtrain's own use.
        self.split_model = plan.split_model
        self.batching = Batching(
            plan.microbatches, microbatches is not None, prove, plan.most_tokens
        )
        self.placeholder = nn.Parameter(torch.empty(0, 0))  # which the Trainer takes out again
        self.model = model
        staged = _check_edges(through_host, self.num_stages)
        self.split_model.divide(plan.partition)
        self.split_model.place(plan.partition)
        self.split_model.connect(staged, self.microbatches)
        self._generation = Generation(self.split_model)
        self._calls = 0
        # Batch norm, for one, can be cut in evaluation mode only.
        self._provers = {mode: Prover(self.split_model, self.batching) for mode in (False, True)}

    @classmethod
    def from_pretrained(
        cls,
        model_class: Any,
        name: str | PathLike[str],
        *,
        model_options: Mapping[str, Any] | None = None,
        prepare: Callable[[Any], nn.Module] | None = None,
        **options: Any,
    ) -> Self:
        """Load a transformers model, in training mode. Each rank reads only its own stages.

        Args:
            model_class: Such as `AutoModelForCausalLM`.
            name: A name on the Hub, or a folder.
            model_options: For the class's own `from_pretrained`, such as `dtype`.
            prepare: From the loaded model to the one to train, as peft's `get_peft_model` is. It
                may be called twice, and sees other ranks' weights on the meta device.
            options: Any argument of `Pipeline`.
        """
        given = dict(model_options or {})
        if not hasattr(model_class, "from_pretrained") or "device_map" in given:
            raise InputError(
                "from_pretrained needs a class such as AutoModelForCausalLM, then a name, and no "
                "device_map: the Pipeline places the model."
            )
        wanted = PipelineOptions(**options)  # a misspelt name fails here, before the slow loading

        def needs_of(skeleton: nn.Module) -> Needs:
            plan = plan_split(skeleton, wanted)
            options["split"] = plan.partition.split  # the loaded model must be split alike
            workers = plan.split_model.layout.workers
            holders = plan.partition.holders
            unneeded = {t for t, stages in holders.items() if workers.keys().isdisjoint(stages)}
            return Needs(unneeded, workers[min(workers)].device.torch_device)

        def prepared(model: nn.Module) -> nn.Module:
            model.train()  # first, so that `prepare` may take a part out of that mode
            if prepare is not None and (result := prepare(model)) is not None:
                model = result
            if not model.training:
                model.train()
            return model

        def loader(**extra: Any) -> nn.Module:
            # Kernels from the Hub are remote code, and are chosen for a device that is not final.
            extra["use_kernels"] = False
            with current_job().busy():
                return model_class.from_pretrained(name, **extra | given)

        if current_job().stages > 1:
            return cls(load_model(loader, prepared, needs_of), **options)
        return cls(prepared(loader()), **options)

    def save_pretrained(
        self, path: str | PathLike[str], *, merge: bool = False, part: str | None = None
    ) -> None:
        """Write the model to the folder `path`, for transformers or peft. Every rank calls this.

        Args:
            merge: Whether to write a plain model, with the adapters added to its weights.
            part: The name of a child to write alone, such as the policy beside a reference.
        """
        save_model(self.split_model, Path(path).absolute(), part, merge=merge)

    def generate(self, inputs: Any, **options: Any) -> Any:
        """transformers' `generate`, in evaluation mode. Every rank of a replica calls this.

        Args:
            inputs: Token ids, or a mapping such as a tokenizer returns.
            options: For the model's own `generate`, such as `max_new_tokens`.
        """
        return self._generation.run(inputs, options)

    @property
    def schedule(self) -> str:
        """The schedule's name."""
        return self.split_model.layout.schedule.name

    @property
    def num_stages(self) -> int:
        """How many stages a replica has."""
        return self.split_model.layout.stages

    @property
    def microbatches(self) -> int:
        """How many pieces a batch is cut into. Setting it counts as choosing it."""
        return self.batching.microbatches

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        require_count("microbatches", count)
        self.batching.microbatches = count
        self.batching.is_chosen = True

    @property
    def split(self) -> list[str]:
        """The names of the modules that begin the stages after the first."""
        return list(self.split_model.placement.partition.split)

    @property
    def devices(self) -> list[torch.device]:
        """This rank's devices."""
        return [worker.device.torch_device for worker in self.split_model.layout.distinct_workers()]

    @property
    def training(self) -> bool:
        """Whether the model is in training mode."""
        return self.model.training

    def train(self, mode: bool = True) -> Self:
        """Put the model in training mode or, if `mode` is False, in evaluation mode."""
        self.split_model.as_loaded = []
        for module in self.split_model.roots():
            module.train(mode)
        return self

    def eval(self) -> Self:
        """Put the model in evaluation mode."""
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the model's own names."""
        held = self.split_model.placement.held
        return ((name, p) for name, p in self.model.named_parameters() if p in held)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters, for its optimizer."""
        own = [parameter for _, parameter in self.named_parameters()]
        is_trained = any(parameter.requires_grad for parameter in self.model.parameters())
        if is_trained and not any(parameter.requires_grad for parameter in own):
            own.append(self.placeholder)  # an optimizer refuses an empty list
        return iter(own)

    def state_dict(self) -> dict[str, Any]:
        """The whole model on the CPU. With one rank per stage, every rank calls this."""
        split_model = self.split_model
        return split_model.whole.collect(split_model.masters, split_model.precision.cast_outputs)

    def load_state_dict(self, source: Source, strict: bool = True) -> tuple[list[str], list[str]]:
        """Load this rank's part of some weights. Returns the missing and the unexpected names.

        Args:
            source: A state dict, a weights file or a folder of safetensors.
            strict: Whether a missing or unexpected name is an error.
        """
        missing, unexpected = self.split_model.whole.load(source, self.split_model.masters, strict)
        self.split_model.starting_weights.note_load(missing, self.split_model.whole.samples)
        return missing, unexpected

    def __call__(self, inputs: Any) -> Any:
        """The output, without gradients. With one rank per stage, None except on the last."""
        model = self.split_model
        prover = self._provers[self.training]
        if not model.is_settled:
            sample = inputs
            if parts := prover.cut(inputs, None).parts:
                sample = parts[0].inputs
            if model.mesh.stages == 1:
                model.settle(model.profile(sample))
            elif model.mesh.replicas == 1:  # other replicas need not be making this call
                model.settle_together(sample)
        self._calls += 1
        with model.race_checked():
            parts = prover.proved_cut(inputs, None, self._calls).parts
            return self._forward(parts or [Microbatch(inputs, None, 0)])

    def _forward(self, parts: list[Microbatch]) -> Any:
        model = self.split_model
        readout = Readout()
        probes = BoundaryProbes(readout)
        outputs = Outputs(model.model, parts)
        seed = common_seed(model.mesh), self._calls, model.mesh.here.replica
        with outputs.counting():
            failure = model.run(Pass([parts], outputs.add, model.precision, seed, probes))
        if failure:
            raise failure.error
        readout.fetch()  # the one wait for each device, which brings the fingerprints to the host
        if mismatches := probes.mismatches():
            raise TrainingFault(transfer_report(0, model.mesh.rank, mismatches[0]))
        if not outputs.is_complete:
            return None
        return outputs.take()

    def __repr__(self) -> str:
        return (
            f"Pipeline({type(self.model).__name__}, devices={list(map(str, self.devices))}, "
            f"split={self.split}, microbatches={self.microbatches}, schedule={self.schedule!r})"
        )


def _check_edges(edges: Sequence[tuple[int, int]], stages: int) -> set[tuple[int, int]]:
    for edge in edges:
        is_pair = isinstance(edge, tuple | list) and len(edge) == 2
        if not is_pair or not all(stage in range(stages) for stage in edge):
            raise InputError(
                f"through_host={edges!r} must list pairs of stages below {stages}, as in [(0, 1)]."
            )
    return {edge for source, target in edges for edge in ((source, target), (target, source))}
