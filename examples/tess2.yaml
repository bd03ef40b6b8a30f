# The settings with which TESS 2 adapted Mistral 7B to diffusion, on about 45B tokens:
#   torchrun --nproc_per_node 8 train_diffusion.py --config examples/tess2.yaml --data CORPUS --output_dir runs/tess2
# It was sampled with: generate.py --num_inference_diffusion_steps 100 --top_p 0.99
model: mistralai/Mistral-7B-v0.1
simplex_value: 5
num_diffusion_steps: 5000
beta_schedule: squaredcos_improved_ddpm
self_condition: logits_mean
self_condition_mix: probabilities
conditional_generation: ul2
max_seq_length: 2048
global_batch_size: 112 # from its tokens, steps and row length
max_steps: 200000
learning_rate: 1.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 5000
num_inference_diffusion_steps: [100]
