"""Run Qwen's example with one line changed: python examples/quickstart.py [MODEL] [SCORER]"""

import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText

from framerepeat_hf import FrameRepeatProcessor

model_id = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-VL-7B-Instruct"
scorer = sys.argv[2] if len(sys.argv) > 2 else "pretrained"

model = AutoModelForImageTextToText.from_pretrained(model_id, device_map="auto")
processor = FrameRepeatProcessor.from_pretrained(model_id, scorer=scorer)  # was AutoProcessor

video = {"type": "video", "video": str(Path(__file__).with_name("demo.mp4"))}
messages = [{"role": "user", "content": [video, {"type": "text", "text": "Which animal appears in the video?"}]}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device)
output = model.generate(**inputs, max_new_tokens=32)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(inputs.plans[0])
