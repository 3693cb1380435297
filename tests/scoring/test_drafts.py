import pytest
import torch
import transformers as tf
from helpers import create_random_frames
from indexed_videos import write_indexed_video
from tiny_models import build_byte_tokenizer

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer, drafts, encoder_backends, similarity
from framerepeat_hf.scoring.candidates import CandidateFrames
from framerepeat_hf.strategies import search
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.video import open_video

REGISTER_POSITIONS = [0, 3, 6, 12]


@pytest.fixture
def siglip_directory(tmp_path, monkeypatch):
    """A random SigLIP with 4 x 4 patches, which takes the place of the default encoder."""
    torch.manual_seed(0)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = build_byte_tokenizer(["<pad>", "<s>", "</s>"])
    text_config = tower | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    vision_config = tower | {"image_size": 32, "patch_size": 8}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text_config, vision_config=vision_config))
    model.vision_model.embeddings.position_embedding.weight.data[REGISTER_POSITIONS] *= 5
    directory = str(tmp_path / "siglip")
    for component in (model, tokenizer, tf.SiglipImageProcessor(size={"height": 32, "width": 32})):
        component.save_pretrained(directory)
    for module in (encoder_backends, similarity):
        monkeypatch.setattr(module, "SIGLIP_ENCODER", directory)
    return directory


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_indexed_video(tmp_path_factory.mktemp("drafts") / "long.mp4", range(1200), fps=2)


def create_scorer(directory, **settings):
    return SiglipScorer(directory, ScorerConfig(device="cpu", dtype="float32", **settings))


@torch.no_grad()
def test_drafts_match_full_tower_with_other_patches_masked(siglip_directory):
    tower = tf.SiglipModel.from_pretrained(siglip_directory).vision_model
    pixels, kept_positions = create_random_frames(2, 32, 32) / 127.5 - 1, [5, 7, 13, 15]
    # The reference places the downscaled image's patches on an otherwise zero image of full size.
    canvas, small = torch.zeros_like(pixels), pixels.reshape(2, 3, 16, 2, 16, 2).mean((3, 5))
    for row, column in [(0, 0), (0, 8), (8, 0), (8, 8)]:
        patch = small[..., row : row + 8, column : column + 8]
        canvas[..., 2 * row + 8 : 2 * row + 16, 2 * column + 8 : 2 * column + 16] = patch
    hidden_states = tower.embeddings(canvas)[:, REGISTER_POSITIONS + kept_positions]
    for layer in tower.encoder.layers:
        hidden_states = layer(hidden_states, None)
    torch.testing.assert_close(drafts.encode_drafts(tower, pixels), tower.head(tower.post_layernorm(hidden_states)))


def test_shortlisted_frames_get_full_features_and_drafts_never_enter_index(siglip_directory, clip, tmp_path):
    scorer, source = create_scorer(siglip_directory, disk=DiskCache(tmp_path / "cache")), open_video(clip)
    arguments = source, [0, 30, 60], source.size, range(100), True
    mixed = scorer.encode_frames(CandidateFrames(*arguments, shortlist=frozenset({30})))
    assert scorer.encoder.load_indexed_features(source.fingerprint, scorer.scorer_config.disk).keys() == {30}
    full = scorer.encode_frames(CandidateFrames(*arguments))
    assert torch.isclose(mixed, full, atol=1e-5).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("strategy", "video_end", "uses_drafts"),
    [("auto", None, True), ("focus", None, True), ("auto", 599, False), ("auto@candidates=100", None, False)],
)
def test_only_default_search_of_long_video_uses_drafts(
    strategy, video_end, uses_drafts, qwen, siglip_directory, long_video, monkeypatch
):
    monkeypatch.setattr(search, "SHORTLIST_LOGIT_MARGIN", 0)
    scorer, source = create_scorer(siglip_directory), open_video(long_video)
    processor = FrameRepeatProcessor.wrap(qwen[1], scorer, num_frames=8)
    plan = processor.plan(source, "Who falls?", strategy, video_end=video_end)
    encoded_count = len(scorer.encoder.load_indexed_features(source.fingerprint, None))
    assert len(plan.pool_scores) > 90 and encoded_count == (16 if uses_drafts else len(plan.pool_scores))


def test_plan_does_not_depend_on_earlier_questions(qwen, siglip_directory, long_video):
    processor = FrameRepeatProcessor.wrap(qwen[1], create_scorer(siglip_directory), num_frames=8)
    first, _, again = (processor.plan(long_video, text) for text in ("Who falls?", "Where is it?", "Who falls?"))
    assert (first.timestamps, first.pool_scores) == (again.timestamps, again.pool_scores)
