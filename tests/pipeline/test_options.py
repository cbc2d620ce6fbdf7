import dataclasses
import inspect
from types import SimpleNamespace

import pytest

from hvtrain import Pipeline
from hvtrain.pipeline.options import PipelineOptions


def test_the_options_are_the_pipelines_arguments_with_their_defaults():
    """Otherwise `from_pretrained` would load the weights of one split and train another."""
    _, *arguments = inspect.signature(Pipeline).parameters.values()
    expected = {argument.name: argument.default for argument in arguments}
    assert dataclasses.asdict(PipelineOptions()) == expected


def test_a_misspelt_option_is_refused_before_anything_is_loaded():
    model_class = SimpleNamespace(from_pretrained=lambda *_, **__: pytest.fail("it was loaded"))
    with pytest.raises(TypeError, match="micro_batches"):
        Pipeline.from_pretrained(model_class, "name", micro_batches=2)
