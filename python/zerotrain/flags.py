"""Each command's keywords, as python/write_flags.py writes them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

Name = str | os.PathLike[str]
# Names, records, a datasets.Dataset or a pandas.DataFrame; or a list of such sources.
Data = Name | Iterable[Any]


class Train(TypedDict, total=False):
    """Keywords:

    config: A DeepSpeed JSON config
    set: Override any config key, such as zero_optimization.stage=3
    model: A Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: Its branch, tag or commit on the hub (default: the one that is recorded, else main)
    adapter: A PEFT adapter or a LoRA checkpoint, to put on --model
    from_scratch: Start from random weights; the model needs only config.json
    add_tokens: New special tokens, whose rows start at the mean of the others
    data: JSON, Parquet, Arrow, CSV, text or tokens: files, globs, folders, or
        org/name[:config][:split]
    columns: Your names for a record's fields, as in prompt=question,completion=answer
    skip_bad_records: Leave out and count the records that cannot be trained on, instead of refusing
        the data
    data_weights: Each name of --data gives this share of the samples
    data_cache: Where tokenised data is kept (default ~/.cache/zerotrain/tokens)
    chat_template: A Jinja template for chats, in place of the model's own
    chat_template_kwargs: Variables for the template, as in '{"enable_thinking": false}'
    token_dtype: The ids of .bin files (default: as the header or the vocabulary says)
    packing: Fill each sample with whole records, which do not see each other
    seq_len: The most tokens in a sample (default: 2048 for texts and packs; chats stay whole)
    too_long: For chats and completions that do not fit (default: cut to --seq-len, or refuse)
    no_shuffle: Take the samples in the order of the files
    objective: Imitate the answers, or prefer the chosen one of each pair (default sft)
    beta: A reward is this multiple of a log-probability's gain (default 0.1, or 2 for simpo)
    simpo_gamma: The margin between the rewards that simpo aims for (default 0.5)
    reference: The model that dpo and ipo measure gains against (default: the starting one)
    eval_data: Held-out data, scored before and after training
    eval_split: Or hold out this much of --data, chosen by the records' content
    eval_steps: Also score it every N steps (default, for the next two: --save-steps, or a tenth of
        all)
    keep_best: Keep the checkpoint with the lowest held-out loss, and export that one
    patience: Stop once N scorings in a row have not lowered that loss
    output: Where the model, checkpoints and metrics go
    overwrite: Replace an earlier run in the output folder
    export_dtype: The result's precision (default: the input's, or that of training if it is finer)
    no_export: Do not write the model at the end
    save_steps: Save a checkpoint every N steps and after the last, in place of the automatic ones
    save_interval: Save an automatic checkpoint after this long, or after 500 steps if that is
        sooner (default 30m)
    keep_last: Keep only the newest N checkpoints
    resume: Go on from a checkpoint, with its settings; auto takes the newest whole one, if any
    restart_data: When resuming with other data or another seed, start at its beginning
    continue_data: Or go on at the same fraction of the epoch
    dtype: The precision to compute in
    seed: For the data order, fresh weights and sampling (default 42)
    micro_batch: Samples that a rank has the memory for at once
    grad_accum: Micro-batches in a step
    pass_tokens: The most tokens in a pass over the blocks (default: by the memory); 0 keeps the
        micro-batches
    tile_tokens: Under --recompute, the most of those that a block works on at once (default: by the
        memory)
    head_rows: The most tokens whose logits exist at once (default: 512 or more, and on a GPU by the
        memory)
    max_steps: Optimizer steps, over as many epochs as that takes
    epochs: Passes over the data (default 1)
    lr: The peak learning rate; for pairs the default is 1e-6, or 1e-5 with LoRA (default 5e-05)
    scheduler: The Trainer's schedules, or one of DeepSpeed's (default: a constant rate)
    warmup_steps: Steps of learning-rate warm-up; below 1, a fraction of all
    weight_decay: The optimizer's weight decay (default 0, or 0.01 with torch_adam)
    spare_biases_and_norms: Do not decay them (the default with no optimizer section)
    no_dropout: Turn off the model's dropout, and an adapter's
    router_aux_loss: Add this multiple of the loss that balances the experts (default: as the
        model's config)
    lora_rank: Train LoRA adapters of this rank, and freeze the rest
    lora_alpha: They count alpha / rank times (default: twice the rank)
    lora_targets: Such as q_proj,v_proj (default: all of the layers' linear modules)
    lora_dropout: Of the adapters' inputs (default 0, or a given adapter's)
    modules_to_save: Train these whole beside the adapters, as in lm_head
    trainable_tokens: And these tokens' rows (default: those of a chat template that is new to the
        model)
    freeze: Do not train the tensors whose names contain a match
    quantize_base: Keep the layers' frozen linear weights in 4 bits
    recompute: Recompute each block in backward instead of keeping its activations
    recompute_level: Or only the norms and activation functions
    auto_fit: If the run would not fit, take the fastest placement that does
    no_fit_check: Go on even if the run is not expected to fit
    gpu_memory: What each rank may use of its device (default: what is free)
    host_memory: What the ranks may use of the host's RAM (default: what is free)
    stage: The ZeRO stage, which says what is partitioned; 3 with no config at all (default 0)
    shard_size: Partition among each N data-parallel ranks, such as a host's (default: among all)
    nproc: Ranks on this host (default: one for each visible GPU, else 1)
    device: What the ranks compute on
    threads: CPU threads for each rank (default: its share of the cores)
    backend: How the ranks communicate
    include: Use only these cards, numbered as nvidia-smi shows them
    auto_free_gpus: Use only the cards that are free (or AUTO_FREE_GPUS=1)
    free_gpu_mem_mb: A card is free below this much use, or FREE_GPU_MEM_MB (default 500)
    wait_for_gpus: Wait this long for enough free cards, as in 2h
    dry_run: Show the ranks and their cards, and start nothing
    nnodes: Hosts in the job; run the command on each (default 1)
    node_rank: This host's number, from 0
    master_addr: The address of host 0
    master_port: Where the ranks meet (default: a free one, or 29500 for several hosts)
    join_timeout: For all ranks to arrive (default 10m)
    timeout: For ranks to wait while none gets any further (default 10m)
    heartbeat_timeout: For another host to be silent (default 6s)
    max_restarts: After a rank fails, resume from the last checkpoint up to N times (default 0)
    report_to: Also log the metrics there, through that tracker's own Python client
    trace: Write a timeline of all streams and ranks, for Perfetto
    peak_tflops: A rank's peak, for MFU (default: the card's published one, else a large product's
        rate)
    share_gpus: Allow more ranks than GPUs, which is slow
    attention: A GPU's kernel for samples of one length (default: the faster in a trial at start-up)
    no_fused_kernels: Run the plain ATen twin of every fused kernel
    stress_streams: On CPU: delay streams at random and poison freed slots
    throttle_copies: On CPU: copy only this much a second to the host
    blocking_copies: Wait for each copy to the host
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    from_scratch: bool | None
    add_tokens: str | Sequence[str] | None
    data: Data | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    skip_bad_records: bool | None
    data_weights: str | float | Sequence[str | float] | None
    data_cache: Name | None
    chat_template: Name | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_dtype: str | None
    packing: bool | None
    seq_len: int | None
    too_long: str | None
    no_shuffle: bool | None
    objective: str | None
    beta: float | None
    simpo_gamma: float | None
    reference: Name | None
    eval_data: Data | None
    eval_split: float | None
    eval_steps: int | None
    keep_best: bool | None
    patience: int | None
    output: Name | None
    overwrite: bool | None
    export_dtype: str | None
    no_export: bool | None
    save_steps: int | None
    save_interval: str | float | None
    keep_last: int | None
    resume: Name | None
    restart_data: bool | None
    continue_data: bool | None
    dtype: str | None
    seed: int | None
    micro_batch: int | None
    grad_accum: int | None
    pass_tokens: int | None
    tile_tokens: int | None
    head_rows: int | None
    max_steps: int | None
    epochs: float | None
    lr: float | None
    scheduler: str | None
    warmup_steps: float | None
    weight_decay: float | None
    spare_biases_and_norms: bool | None
    no_dropout: bool | None
    router_aux_loss: float | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None
    lora_dropout: float | None
    modules_to_save: str | Sequence[str] | None
    trainable_tokens: str | float | Sequence[str | float] | None
    freeze: str | Sequence[str] | None
    quantize_base: str | None
    recompute: bool | None
    recompute_level: str | None
    auto_fit: bool | None
    no_fit_check: bool | None
    gpu_memory: str | float | None
    host_memory: str | float | None
    stage: int | None
    shard_size: int | None
    nproc: int | None
    device: str | None
    threads: int | None
    backend: str | None
    include: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    join_timeout: str | float | None
    timeout: str | float | None
    heartbeat_timeout: str | float | None
    max_restarts: int | None
    report_to: str | Sequence[str] | None
    trace: Name | None
    peak_tflops: float | None
    share_gpus: bool | None
    attention: str | None
    no_fused_kernels: bool | None
    stress_streams: int | None
    throttle_copies: str | float | None
    blocking_copies: bool | None


class Eval(TypedDict, total=False):
    """Keywords:

    config: A DeepSpeed JSON config
    set: Override any config key, such as zero_optimization.stage=3
    model: A Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: Its branch, tag or commit on the hub (default: the one that is recorded, else main)
    adapter: A PEFT adapter or a LoRA checkpoint, to put on --model
    data: JSON, Parquet, Arrow, CSV, text or tokens: files, globs, folders, or
        org/name[:config][:split]
    columns: Your names for a record's fields, as in prompt=question,completion=answer
    skip_bad_records: Leave out and count the records that cannot be trained on, instead of refusing
        the data
    data_cache: Where tokenised data is kept (default ~/.cache/zerotrain/tokens)
    chat_template: A Jinja template for chats, in place of the model's own
    chat_template_kwargs: Variables for the template, as in '{"enable_thinking": false}'
    token_dtype: The ids of .bin files (default: as the header or the vocabulary says)
    packing: Fill each sample with whole records, which do not see each other
    seq_len: The most tokens in a sample (default: 2048 for texts and packs; chats stay whole)
    too_long: For chats and completions that do not fit (default: cut to --seq-len, or refuse)
    objective: Imitate the answers, or prefer the chosen one of each pair (default sft)
    beta: A reward is this multiple of a log-probability's gain (default 0.1, or 2 for simpo)
    simpo_gamma: The margin between the rewards that simpo aims for (default 0.5)
    reference: The model that dpo and ipo measure gains against (default: the starting one)
    dtype: The precision to compute in
    micro_batch: Samples that a rank has the memory for at once
    pass_tokens: The most tokens in a pass over the blocks (default: by the memory); 0 keeps the
        micro-batches
    quantize_base: Keep the layers' frozen linear weights in 4 bits
    no_fit_check: Go on even if the run is not expected to fit
    gpu_memory: What each rank may use of its device (default: what is free)
    host_memory: What the ranks may use of the host's RAM (default: what is free)
    stage: The ZeRO stage, which says what is partitioned; 3 with no config at all (default 0)
    shard_size: Partition among each N data-parallel ranks, such as a host's (default: among all)
    nproc: Ranks on this host (default: one for each visible GPU, else 1)
    device: What the ranks compute on
    threads: CPU threads for each rank (default: its share of the cores)
    backend: How the ranks communicate
    include: Use only these cards, numbered as nvidia-smi shows them
    auto_free_gpus: Use only the cards that are free (or AUTO_FREE_GPUS=1)
    free_gpu_mem_mb: A card is free below this much use, or FREE_GPU_MEM_MB (default 500)
    wait_for_gpus: Wait this long for enough free cards, as in 2h
    dry_run: Show the ranks and their cards, and start nothing
    nnodes: Hosts in the job; run the command on each (default 1)
    node_rank: This host's number, from 0
    master_addr: The address of host 0
    master_port: Where the ranks meet (default: a free one, or 29500 for several hosts)
    join_timeout: For all ranks to arrive (default 10m)
    timeout: For ranks to wait while none gets any further (default 10m)
    heartbeat_timeout: For another host to be silent (default 6s)
    share_gpus: Allow more ranks than GPUs, which is slow
    no_fused_kernels: Run the plain ATen twin of every fused kernel
    stress_streams: On CPU: delay streams at random and poison freed slots
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    data: Data | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    skip_bad_records: bool | None
    data_cache: Name | None
    chat_template: Name | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_dtype: str | None
    packing: bool | None
    seq_len: int | None
    too_long: str | None
    objective: str | None
    beta: float | None
    simpo_gamma: float | None
    reference: Name | None
    dtype: str | None
    micro_batch: int | None
    pass_tokens: int | None
    quantize_base: str | None
    no_fit_check: bool | None
    gpu_memory: str | float | None
    host_memory: str | float | None
    stage: int | None
    shard_size: int | None
    nproc: int | None
    device: str | None
    threads: int | None
    backend: str | None
    include: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    join_timeout: str | float | None
    timeout: str | float | None
    heartbeat_timeout: str | float | None
    share_gpus: bool | None
    no_fused_kernels: bool | None
    stress_streams: int | None


class Generate(TypedDict, total=False):
    """Keywords:

    config: A DeepSpeed JSON config
    set: Override any config key, such as zero_optimization.stage=3
    model: A Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: Its branch, tag or commit on the hub (default: the one that is recorded, else main)
    adapter: A PEFT adapter or a LoRA checkpoint, to put on --model
    chat_template: A Jinja template for chats, in place of the model's own
    chat_template_kwargs: Variables for the template, as in '{"enable_thinking": false}'
    prompt: The text to continue
    chat: Take it as a user's message, and answer through the chat template
    system: A system message to begin the chat with
    max_new_tokens: The most tokens to generate (default 128, or 2048 for an answer in a chat)
    temperature: Above 0, sample instead of taking the likeliest token
    top_k: Sample among the N likeliest tokens
    top_p: Sample among the likeliest tokens that add up to this probability (default 1)
    dtype: The precision to compute in
    seed: For the data order, fresh weights and sampling (default 42)
    quantize_base: Keep the layers' frozen linear weights in 4 bits
    no_fit_check: Go on even if the run is not expected to fit
    gpu_memory: What each rank may use of its device (default: what is free)
    host_memory: What the ranks may use of the host's RAM (default: what is free)
    stage: The ZeRO stage, which says what is partitioned; 3 with no config at all (default 0)
    shard_size: Partition among each N data-parallel ranks, such as a host's (default: among all)
    nproc: Ranks on this host (default: one for each visible GPU, else 1)
    device: What the ranks compute on
    threads: CPU threads for each rank (default: its share of the cores)
    backend: How the ranks communicate
    include: Use only these cards, numbered as nvidia-smi shows them
    auto_free_gpus: Use only the cards that are free (or AUTO_FREE_GPUS=1)
    free_gpu_mem_mb: A card is free below this much use, or FREE_GPU_MEM_MB (default 500)
    wait_for_gpus: Wait this long for enough free cards, as in 2h
    dry_run: Show the ranks and their cards, and start nothing
    nnodes: Hosts in the job; run the command on each (default 1)
    node_rank: This host's number, from 0
    master_addr: The address of host 0
    master_port: Where the ranks meet (default: a free one, or 29500 for several hosts)
    join_timeout: For all ranks to arrive (default 10m)
    timeout: For ranks to wait while none gets any further (default 10m)
    heartbeat_timeout: For another host to be silent (default 6s)
    share_gpus: Allow more ranks than GPUs, which is slow
    no_fused_kernels: Run the plain ATen twin of every fused kernel
    stress_streams: On CPU: delay streams at random and poison freed slots
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    chat_template: Name | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    prompt: str | None
    chat: bool | None
    system: str | None
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    dtype: str | None
    seed: int | None
    quantize_base: str | None
    no_fit_check: bool | None
    gpu_memory: str | float | None
    host_memory: str | float | None
    stage: int | None
    shard_size: int | None
    nproc: int | None
    device: str | None
    threads: int | None
    backend: str | None
    include: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    join_timeout: str | float | None
    timeout: str | float | None
    heartbeat_timeout: str | float | None
    share_gpus: bool | None
    no_fused_kernels: bool | None
    stress_streams: int | None


class Consolidate(TypedDict, total=False):
    """Keywords:

    dtype: The result's precision (default: the smallest that keeps what was trained)
    model: The base, if it has moved; or where config.json and the tokenizer come from
    revision: The base's branch, tag or commit on the hub (default: the one that is recorded)
    adapter_only: Write a LoRA checkpoint as a PEFT adapter, instead of merging it
    max_shard_size: The largest file, unless one tensor is larger (default 5GB)
    overwrite: Replace a model that zerotrain wrote in the folder
    """

    dtype: str | None
    model: Name | None
    revision: str | None
    adapter_only: bool | None
    max_shard_size: str | float | None
    overwrite: bool | None
