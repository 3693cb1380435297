# REVISOR's recipe. On eight GPUs, an update holds 32 questions with 8 rollouts each:
#   accelerate launch --num_processes 8 -m framerepeat_hf train-revisor train.jsonl --config examples/revisor_paper.yaml
max_trace_tokens: 512
model: Qwen/Qwen2.5-VL-7B-Instruct
output_dir: runs/revisor
sparse_fps: 1
dense_fps: 2
max_video_tokens: 8192
answer_weight: 0.6
sufficiency_weight: 0.3
format_weight: 0.1
num_generations: 8
learning_rate: 1.0e-6
per_device_train_batch_size: 1
gradient_accumulation_steps: 32
bf16: true
deepspeed: examples/zero2.json  # needs `pip install deepspeed`
