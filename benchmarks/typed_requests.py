"""Count the user requests for which `auto` drops a base frame: python benchmarks/typed_requests.py VIDEO

The requests are the query classifier's held-out, model-labelled examples, in eight languages.
"""

import json
import sys
from pathlib import Path

import torch
from real_video import MODEL

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.video import open_video

REQUESTS_PATH = Path(__file__).parents[1] / "model_cards/query-classifier/test_requests.jsonl"

processor, source = FrameRepeatProcessor.from_pretrained(MODEL, num_frames=16), open_video(sys.argv[1])
base_video = processor.plan(source, "", "none").video
requests = [json.loads(line) for line in REQUESTS_PATH.read_text(encoding="utf-8").splitlines()]
dropped_count = added_count = 0
for request in requests:
    plan = processor.plan(source, request["text"])
    dropped_count += not torch.equal(plan.get_frames(plan.video_order), base_video.frames)
    added_count += bool(plan.added)
print(f"Of {len(requests)} requests, {dropped_count} changed the base frames and {added_count} got added frames.")
