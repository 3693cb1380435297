# framerepeat train SUITE/train.jsonl --eval-questions SUITE/design-moment-16.jsonl \
#     --config model_cards/pretrained.yaml --cache-dir SUITE/cache --output-dir scorer
# benchmarks/real_video_suite.py builds SUITE. The config and weights go to src/framerepeat_hf/scoring/pretrained.
model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct  # only its processor is loaded, to sample the frames
scorer: siglip
num_frames: 96
gain_method: annotated
interval_weight: 1
regression_weight: 0
ranking_weight: 0
eval_top_k: 1
learning_rate: 0.01
gradient_accumulation_steps: 16
dataloader_num_workers: 0
save_strategy: "no"
