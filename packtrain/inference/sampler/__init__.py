"""The engine behind sampling.py.

The parts, in the order in which to read them:

    replies.py          `Options`, `Request` and `Reply`
    engine.py           the queue of requests, each of which is a `Generation` (generations.py)
    paged_engine.py     the fast engine's step: admit, prefill, decode
    pages.py            whose each page of the KV cache (kv_cache.py) is, and the kept prefixes
    passes.py           the inputs of a forward pass, which paged_model.py runs
    prompt_images.py    where a prompt's images lie, and the positions that they give it
    paged_attention.py  the attention that reads the pages, with cpu_attention.py
    mixers.py           a hybrid's recurrent state, with mixer_kernels.py
    draws.py            from logits to tokens; drawer.py gives each row its own options
    fast_steps.py       on CUDA: compiled steps and graphs, and their checks
    cpu_weights.py      on a CPU: linear layers that suit a few rows
    cpu_layers.py       on a CPU: Llama's layer in fewer operators
    workspace.py        how much memory the fast engine takes, and what it leaves for the next
    stock_engine.py     transformers' `generate`, for beam search and the models that need it
    engine_trial.py     which of the two engines is exact for a model
    sampled_model.py    what is changed on the model while an engine is open
    merged_adapters.py  LoRA's layers as plain ones
    findings.py         what is remembered of a model between engines
"""
