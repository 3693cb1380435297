import json
import os
from functools import partial

os.environ["HF_HUB_OFFLINE"] = "1"  # No test may depend on a download.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models run fastest on one thread.

import huggingface_hub.constants
import pytest
import torch
import transformers
from helpers import classify_by_keyword
from indexed_videos import write_indexed_video
from tiny_models import FAMILIES, build_tiny_model, build_tiny_processor, save_tiny_encoder
from tiny_speech_models import save_tiny_sentence_encoder

from framerepeat_hf import FrameRepeatConfig, FrameRepeatScorer
from framerepeat_hf.aoi.initialization import SIGLIP_ARCHITECTURE
from framerepeat_hf.models.versions import VERSION_ERROR, is_transformers_5_27_available
from framerepeat_hf.scoring import ClipScorer, SiglipScorer, registry
from framerepeat_hf.scoring.registry import NAMED_SCORERS
from framerepeat_hf.speech import similarity
from framerepeat_hf.strategies import classification

SPARSE_FAMILIES = ("qwen4",)


def pytest_runtest_setup(item):
    family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
    if item.get_closest_marker("requires_dense_attention") and family in SPARSE_FAMILIES:
        pytest.skip(f"{family} has sparse attention. test_other_models.py checks that the feature raises an error.")
    if item.get_closest_marker("requires_transformers_5_27") and not is_transformers_5_27_available():
        pytest.skip(VERSION_ERROR)


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    if request.param not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} does not support model_type={request.param!r}.")
    return request.param


@pytest.fixture(scope="session")
def base_processor(family):
    return build_tiny_processor(family)


@pytest.fixture(scope="session")
def model(family, base_processor):
    return build_tiny_model(family, base_processor)


@pytest.fixture(scope="session")
def qwen():
    """A Qwen2.5-VL `(model, processor)` pair, for tests that do not depend on the model family."""
    processor = build_tiny_processor("qwen2_5_vl")
    return build_tiny_model("qwen2_5_vl", processor), processor


@pytest.fixture(scope="session")
def model_directory(qwen, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    for component in qwen:
        component.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def encoder_directory(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session", autouse=True)
def tiny_named_scorers(encoder_directory, tmp_path_factory):
    """Replace the downloaded encoders with the tiny encoder, and point HF_HOME at a temporary directory."""

    def build_scorer(scorer_class, encoder, scorer_config):
        return scorer_class(encoder or encoder_directory, scorer_config)

    pretrained_directory = tmp_path_factory.mktemp("pretrained")
    architecture = SIGLIP_ARCHITECTURE | {"encoder": encoder_directory}
    pretrained_config = FrameRepeatConfig(hidden_size=16, num_attention_heads=2, **architecture)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NAMED_SCORERS, "siglip", partial(build_scorer, SiglipScorer))
        patch.setattr(registry, "PRETRAINED_DIRECTORY", pretrained_directory)
        patch.setitem(NAMED_SCORERS, "clip", partial(build_scorer, ClipScorer))
        patch.setattr(classification, "classify_query", classify_by_keyword)
        patch.setattr(similarity, "SENTENCE_ENCODER", save_tiny_sentence_encoder(tmp_path_factory.mktemp("bert")))
        patch.setattr(huggingface_hub.constants, "HF_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        FrameRepeatScorer(pretrained_config).save_pretrained(pretrained_directory)
        yield


@pytest.fixture
def scorer(encoder_directory):
    torch.manual_seed(0)
    return FrameRepeatScorer(FrameRepeatConfig(hidden_size=16, num_attention_heads=2, encoder=encoder_directory))


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Three videos of 100 frames at 10 fps, whose pixels encode the values 0-99, 100-199 and 200-299."""
    directory = tmp_path_factory.mktemp("clips")
    paths = [directory / f"clip{index}.mp4" for index in range(3)]
    return [write_indexed_video(path, range(100 * index, 100 * index + 100)) for index, path in enumerate(paths)]


@pytest.fixture(scope="session")
def clip(clips):
    return clips[0]


@pytest.fixture
def question_file(clips, tmp_path):
    rows = [
        {
            "video": clips[index % 3],
            "question": f"What happens in part {index}?",
            "options": ["a fall", "a jump", "nothing"],
            "answer": "ABC"[index % 3],
            "span": [index, index + 1.5],
            "category": "odd" if index % 2 else "even",
        }
        for index in range(8)
    ]
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(params=[1, 3])
def threads(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original_count)


@pytest.fixture(scope="session")
def minutes(tmp_path_factory):
    """A video of 200 seconds at 5 fps, whose pixels encode the frame index."""
    return write_indexed_video(tmp_path_factory.mktemp("long") / "long.mp4", range(1000), fps=5)
