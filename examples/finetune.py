"""Fine-tune a video model with LoRA: python examples/finetune.py [MODEL] [SCORER] [OUTPUT_DIRECTORY]

Requires TRL and PEFT: pip install ".[revisor]"
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer

from framerepeat_hf import DataCollatorForVideoChat, FrameRepeatProcessor

model_id = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
scorer = sys.argv[2] if len(sys.argv) > 2 else "pretrained"
output_directory = sys.argv[3] if len(sys.argv) > 3 else "runs/finetuned"

video = {"type": "video", "video": str(Path(__file__).with_name("demo.mp4"))}
answers = {"Which animal appears?": "A cat named Chelsea.", "Who wears the orange suit?": "Eileen Collins."}
rows = [
    {
        "messages": [
            {"role": "user", "content": [video, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
    }
    for question, answer in answers.items()
]

# Two base frames keep this example short on a CPU.
processor = FrameRepeatProcessor.from_pretrained(model_id, scorer=scorer, num_frames=2)
args = SFTConfig(
    output_directory,
    remove_unused_columns=False,
    dataset_kwargs={"skip_prepare_dataset": True},
    per_device_train_batch_size=1,
    num_train_epochs=2,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = SFTTrainer(
    AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32),
    args,
    data_collator=DataCollatorForVideoChat(processor),
    train_dataset=Dataset.from_list(rows),
    processing_class=processor,
    peft_config=LoraConfig(target_modules=r".*(text|language)_model.*\.(q|v)_proj"),
)
trainer.train()
trainer.save_model()  # Saves the adapter, and the processor with its settings.
