# FrameRepeat's recipe (its Table 5). Eight GPUs give the paper's batch of 32:
#   accelerate launch --num_processes 8 -m framerepeat_hf train kept.jsonl --config examples/framerepeat_paper.yaml
model: Qwen/Qwen2.5-VL-7B-Instruct
output_dir: runs/scorer
head: attention  # the paper's network on CLIP ViT-L/14, in place of the default scorer
num_frames: 128
gain_method: exact
num_top_candidates: 16
num_random_candidates: 16
regression_weight: 1.0
ranking_weight: 0.1
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
bf16: true
deepspeed: examples/zero2.json  # needs `pip install deepspeed`
# The paper gives no frame size. This one keeps 128 frames near 17,000 tokens.
max_pixels: 207360
