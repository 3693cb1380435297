"""Transcription of one audio window with Whisper."""

import re
import zlib

import torch
from transformers import AutoModelForSpeechSeq2Seq, GenerationMixin, WhisperProcessor, WhisperTimeStampLogitsProcessor
from transformers.modeling_outputs import BaseModelOutput

from ..data.timed_text import Cue
from .pretrained import LazyModel
from .windows import SAMPLE_RATE, STEPS_PER_SECOND, AudioWindow

SECONDS_PER_TIMESTAMP = 0.02
MAX_SEQUENCE_TOKENS = 224
# The Whisper paper (section 4.5) treats these as a failed decoding.
MIN_MEAN_LOG_PROBABILITY, MAX_COMPRESSION_RATIO = -1.0, 2.4
# Where Whisper predicts that there is no speech, only a confident transcript is kept.
MAX_NO_SPEECH_PROBABILITY, MIN_CONFIDENT_LOG_PROBABILITY = 0.6, -0.5
MIN_ADVANCE_SECONDS = 1.0


class WhisperTranscriber(LazyModel):
    """Greedy decoding with timestamps. The language is detected in each window."""

    auto_class, preprocessor_class = AutoModelForSpeechSeq2Seq, WhisperProcessor

    def transcribe_window(self, window: AudioWindow) -> list[Cue]:
        """Return the cues of `window`, trimmed to its audible steps."""
        cues: list[Cue] = []
        while window.find_activity(window.start, window.end):
            with self.run_inference():
                segments, resume_time = self._parse_segments(self._generate_tokens(window), window)
            for segment in segments:
                if (interval := window.find_activity(segment.start, segment.end)) and is_speech_text(segment.text):
                    cues.append(Cue(round(interval[0], 2), round(interval[1], 2), segment.text))
            if resume_time is None or resume_time < window.start + MIN_ADVANCE_SECONDS:
                break
            window = window.slice_steps(round((resume_time - window.start) * STEPS_PER_SECOND))
        return cues

    def _generate_tokens(self, window: AudioWindow) -> list[int]:
        """Return the generated token ids, or none if `window` has no speech."""
        config, extractor = self.model.generation_config, self.preprocessor.feature_extractor
        features = extractor(window.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        # The no-speech test, language detection and decoding share one encoder pass.
        encoded = BaseModelOutput(self.model.get_encoder()(features.to(self.device)).last_hidden_state)
        start_ids = torch.tensor([[config.decoder_start_token_id]], device=self.device)
        probabilities = self.model(encoder_outputs=encoded, decoder_input_ids=start_ids).logits[0, 0].softmax(-1)
        prompt_ids = [config.decoder_start_token_id]
        if getattr(config, "is_multilingual", False):
            language_id = max(config.lang_to_id.values(), key=lambda token_id: probabilities[token_id])
            prompt_ids += [language_id, config.task_to_id["transcribe"]]
        # Whisper's own `generate` would encode the window again, and split it without regard to pauses.
        output = GenerationMixin.generate(
            self.model,
            encoder_outputs=encoded,
            decoder_input_ids=torch.tensor([prompt_ids], device=self.device),
            logits_processor=[WhisperTimeStampLogitsProcessor(config, begin_index=len(prompt_ids))],
            max_length=MAX_SEQUENCE_TOKENS,
            num_beams=1,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
        )
        token_ids = output.sequences[0, len(prompt_ids) :]
        log_probability = torch.cat(output.scores).log_softmax(-1).gather(1, token_ids[:, None]).mean()
        # The no-speech token precedes the no-timestamps token in every Whisper vocabulary.
        has_no_speech = probabilities[config.no_timestamps_token_id - 1] > MAX_NO_SPEECH_PROBABILITY
        if log_probability < (MIN_CONFIDENT_LOG_PROBABILITY if has_no_speech else MIN_MEAN_LOG_PROBABILITY):
            return []
        return [token_id for token_id in token_ids.tolist() if token_id != self.preprocessor.tokenizer.eos_token_id]

    def _parse_segments(self, token_ids: list[int], window: AudioWindow) -> tuple[list[Cue], float | None]:
        """Return the timed texts, and the time from which Whisper left the audio untranscribed, if it did."""
        first_timestamp_id = self.model.generation_config.no_timestamps_token_id + 1
        segments, start, text_ids = [], window.start, list[int]()
        for token_id in token_ids:
            if token_id < first_timestamp_id:
                text_ids.append(token_id)
                continue
            time = window.start + (token_id - first_timestamp_id) * SECONDS_PER_TIMESTAMP
            if text_ids:
                segments.append(Cue(start, time, self._decode_text(text_ids)))
            start, text_ids = time, []
        if not segments:
            return [Cue(start, window.end, self._decode_text(text_ids))], None
        # A complete transcript ends with a single timestamp.
        is_complete = token_ids[-2] < first_timestamp_id <= token_ids[-1]
        return segments, None if is_complete else segments[-1].end

    def _decode_text(self, token_ids: list[int]) -> str:
        text = self.preprocessor.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join(text.split())


def is_speech_text(text: str) -> bool:
    """Return whether `text` has words and is not a repetition loop."""
    data = text.encode()
    return bool(re.search(r"\w", text)) and len(data) <= MAX_COMPRESSION_RATIO * len(zlib.compress(data))
