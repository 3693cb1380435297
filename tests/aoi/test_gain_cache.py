import copy
import dataclasses
import shutil

import pytest
import torch

from framerepeat_hf import load_questions
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.gain_cache import GainCache
from framerepeat_hf.aoi.labeling import GainLabeler
from framerepeat_hf.aoi.samples import Sample


@pytest.mark.requires_transformers_5_27
def test_gains_key_depends_on_model_question_settings_and_content(qwen, scorer, question_file, clips, tmp_path):
    question = dataclasses.replace(load_questions(question_file)[0], video=str(shutil.copy(clips[0], tmp_path)))
    tuned = copy.deepcopy(qwen[0])
    tuned.lm_head.weight.data += 0.01

    def get_key(model=qwen[0], question=question, **settings):
        settings = GainSettings(cache_dir=str(tmp_path), **settings)
        return GainLabeler(model, qwen[1], settings, scorer.encoder).cache.get_gains_key(question)

    changes = {"question": "Else?", "options": ["x", "y"], "answer": "B", "video_end": 3.0}
    settings = {"num_frames": 4, "max_pixels": 999, "gain_method": "gradient", "repeat_unit": "frame"}
    keys = [get_key(), get_key(tuned), get_key(copy.deepcopy(qwen[0]).bfloat16())]
    keys += [get_key(question=dataclasses.replace(question, **{name: value})) for name, value in changes.items()]
    keys += [get_key(**{name: value}) for name, value in settings.items()]
    assert get_key(question=dataclasses.replace(question, video=clips[0])) == keys[0]
    shutil.copy(clips[1], question.video)
    assert len({*keys, get_key()}) == len(keys) + 1


def test_default_method_reuses_only_complete_exact_gains(qwen, question_file, tmp_path):
    def create_cache(**settings):
        return GainCache(qwen[1], GainSettings(2, cache_dir=str(tmp_path), **settings), "model", "encoder")

    question, exact_cache = load_questions(question_file)[0], create_cache(gain_method="exact")
    exact_cache.store_gains(Sample(question), torch.tensor([0.5, torch.nan]), True)
    assert create_cache().load_cached_gains(question) is None
    exact_cache.store_gains(Sample(question), torch.tensor([torch.nan, 0.25]), True)
    assert create_cache().load_cached_gains(question).tolist() == [0.5, 0.25]
    assert create_cache(gain_method="local").load_cached_gains(question) is None
    assert create_cache(repeat_unit="frame").gain_method == "exact"
