"""Tiny speech models with known outputs, and videos with tones at known times."""

import subprocess

import torch
import transformers as tf
from tokenizers import pre_tokenizers

# The words of one group share an embedding, and all other words have none.
SYNONYMS = [("party", "celebration"), ("budget", "money"), ("hiring", "recruiting"), ("car",), ("red",)]
TRANSCRIBED_TEXT = "celebration"


def save_tiny_sentence_encoder(directory):
    """Save a BERT whose cosine similarity is that of the counts of `SYNONYMS`, and return its directory."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word for group in SYNONYMS for word in group)]
    tokenizer = tf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"hidden_size": 2 * len(SYNONYMS), "num_hidden_layers": 0, "num_attention_heads": 1}
    model = tf.BertModel(tf.BertConfig(vocab_size=len(words), **sizes)).requires_grad_(False)
    embeddings = model.embeddings
    for table in (embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings):
        table.weight.zero_()
    for index, group in enumerate(SYNONYMS):
        for word in group:
            # A zero mean keeps the groups orthogonal after layer normalization.
            embeddings.word_embeddings.weight[words.index(word), 2 * index : 2 * index + 2] = torch.tensor([1, -1])
    for component in (model, tokenizer):
        component.save_pretrained(directory)
    return str(directory)


def save_tiny_whisper(directory, bias=100.0):
    """Save a random Whisper that `bias` steers to `TRANSCRIBED_TEXT` for the first 4 seconds of any input."""
    special_tokens = ["endoftext", "startoftranscript", "en", "transcribe", "nospeech", "notimestamps"]
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), TRANSCRIBED_TEXT, *(f"<|{name}|>" for name in special_tokens)]
    tokenizer = tf.WhisperTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    word, end, start, language, task, _, no_timestamps = range(256, len(tokens))
    token_ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    config = tf.WhisperConfig(vocab_size=len(tokens) + 1501, d_model=8, **sizes, **token_ids)
    model = tf.WhisperForConditionalGeneration(config)
    sequence = [task, len(tokens), word, len(tokens) + 200, end]
    model.generation_config = tf.GenerationConfig(
        sequence_bias=[[sequence[index : index + 2], bias] for index in range(len(sequence) - 1)],
        is_multilingual=True,
        lang_to_id={"<|en|>": language},
        task_to_id={"transcribe": task},
        no_timestamps_token_id=no_timestamps,
        **token_ids,
    )
    for component in (model, tf.WhisperProcessor(tf.WhisperFeatureExtractor(), tokenizer)):
        component.save_pretrained(directory)
    return str(directory)


def write_tone_video(path, intervals, seconds=10, flags=""):
    """Write a video that is white and plays a tone during `intervals`, and is otherwise black and silent."""
    is_on = "+".join(f"gte(t,{start})*lt(t,{end})" for start, end in intervals) or "0"
    video = f"color=black:s=32x32:r=10:d={seconds},drawbox=c=white:t=fill:enable='{is_on}'"
    audio = f"sine=1000:r=32000:d={seconds},volume=0:enable='not({is_on})'"
    inputs = ["-f", "lavfi", "-i", video, "-f", "lavfi", "-i", audio]
    subprocess.run(["ffmpeg", "-v", "error", "-threads", "1", *inputs, *flags.split(), str(path)], check=True)
    return str(path)
