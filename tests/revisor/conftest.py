import pytest
import torch

from framerepeat_hf.generation.decoding import TokenSampler
from framerepeat_hf.generation.outputs import Completion


@pytest.fixture
def stub_completions(monkeypatch):
    """Return a function that replaces generation with the completions `texts` and records the prompts."""

    def install_completions(*texts):
        completions, prompts = iter(texts), []

        def build_completion(request):
            prompts.append(request.prompt)
            text = next(completions)
            return Completion(request.sampler.backbone.prompt_builder.encode(text), text, True, torch.zeros(0))

        monkeypatch.setattr(
            TokenSampler, "generate_completions", lambda requests: list(map(build_completion, requests))
        )
        return prompts

    return install_completions
