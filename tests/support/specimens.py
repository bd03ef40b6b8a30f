"""The flags of the runs in tests/stored/v1."""

RUN = (
    "--max_seq_length 96 --global_batch_size 2 --max_steps 4 --save_steps 2 "
    "--learning_rate 1e-2 --precision fp32"
)
# Each was stopped after step 2. expected.json has the losses of the unbroken runs.
RUNS = {
    "full": ("train", f"--model model --data packed {RUN}"),
    "lora": ("train", f"--model model --data chats.jsonl --use_lora --lora_rank 2 {RUN}"),
    "diffusion": (
        "train_diffusion",
        f"--model model --data chats.jsonl --max_target_length 8 --use_model cdcd {RUN}",
    ),
}
