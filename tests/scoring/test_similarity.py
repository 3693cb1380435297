"""The default scorer against a reference computation."""

import torch
import transformers as tf
from helpers import create_random_frames

from framerepeat_hf import read_video
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer


def test_siglip_scorer_matches_reference_moment_prior(encoder_directory):
    frames, model = create_random_frames(5, 16, 16), tf.CLIPModel.from_pretrained(encoder_directory)
    pixels = tf.AutoImageProcessor.from_pretrained(encoder_directory)(frames, return_tensors="pt")
    tokenizer = tf.AutoTokenizer.from_pretrained(encoder_directory)
    scorer = SiglipScorer(encoder_directory, ScorerConfig(dtype="float32"))

    def compute_cosines(text):
        output = model(input_ids=tokenizer(text, return_tensors="pt")["input_ids"], **pixels)
        return (output.image_embeds @ output.text_embeds[0]).detach()

    def score_question(question):
        return scorer.score(read_video(frames), f"{question}\nA. a Dog\nB. tea")

    similarities = (
        torch.stack(
            [compute_cosines(f"which pet? {option}") + compute_cosines("which pet?") for option in ("a dog", "tea")]
        )
        / 2
    )
    torch.testing.assert_close(score_question("Which Pet?"), similarities.amax(0))
    similarities = (
        torch.stack(
            [compute_cosines(f"which is shown? {option}") + compute_cosines(option) for option in ("a dog", "tea")]
        )
        / 2
    )
    torch.testing.assert_close(score_question("Which is shown?"), similarities.amax(0) - similarities.mean(0) / 3)
    torch.testing.assert_close(scorer.score(read_video(frames), "Which Pet?"), compute_cosines("which pet?"))
