"""Each command's keywords, as python/write_flags.py writes them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

Name = str | os.PathLike[str]
# Names, records, a datasets.Dataset or a pandas.DataFrame; or a list of such sources.
Data = Name | Iterable[Any]
# A built-in's name, "FILE.py:FUNCTION", or a function with TRL's signature.
Reward = str | Callable[..., Any]


class Train(TypedDict, total=False):
    """Keywords:

    config: A DeepSpeed JSON config, or TRL's YAML or JSON file of the Trainer's arguments
    set: Override any config key, such as zero_optimization.stage=3
    model: The model to load: a Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: The model's branch, tag or commit on the hub (default: the one that an adapter or a
        checkpoint records, else main)
    adapter: A PEFT adapter or a LoRA checkpoint to load on top of --model
    from_scratch: Start from random weights; --model then needs only a config.json
    add_tokens: Special tokens to add to the tokenizer. Their embeddings start at the mean of the
        existing ones
    eos_token: Another end-of-text token for the tokenizer, such as the one that ends a new
        template's turns
    data: The dataset: files, globs, folders, or a hub dataset as org/name[:config][:split]. Files
        may be JSON, Parquet, Arrow, CSV, text or token ids
    columns: Map the fields that zerotrain reads to your dataset's columns, as in
        prompt=question,completion=answer
    skip_bad_records: Skip and count the records that cannot be used, instead of stopping with an
        error
    data_weights: Mixing weights, one for each entry of --data: 3 1 draws three quarters of the
        samples from the first entry
    data_cache: The folder that caches tokenised data (default ~/.cache/zerotrain/tokens)
    chat_template: The chat template to use in place of the model's own: chatml, or a Jinja file
    chat_template_text: The same, given as the template's text
    chat_template_kwargs: Variables to pass to the chat template, as in '{"enable_thinking": false}'
    token_dtype: NumPy's name for the integer type of the token ids in .bin files, such as uint16
        (default: from the file's header, else from the vocabulary size)
    packing: Pack several whole records into each sample of up to --seq-len tokens. Attention does
        not cross between records
    seq_len: The maximum number of tokens in a sample (default: 2048 for plain text and for
        --packing; chats are not truncated)
    too_long: Truncate (cut) or skip (drop) the chats and completions that are too long (default:
        cut if --seq-len is given, else stop with an error)
    cut_texts: Treat a record's text that is too long as a chat is treated, instead of splitting it
        into several samples
    train_on: Which tokens count in the loss: only the answers, all but a record's separate prompt
        as in TRL, or all tokens (default answers)
    no_shuffle: Train on the samples in file order, without shuffling
    objective: What the model learns from: given answers (sft), pairs of chosen and rejected answers
        (dpo, ipo, simpo, apo_zero), rewards for its own answers (grpo), or a teacher's distribution
        (distill) (default sft)
    beta: The beta of the DPO, IPO or SimPO loss, which scales the implicit rewards (default 0.1, or
        2 for simpo). For GRPO, the weight of the KL term (default 0)
    simpo_gamma: SimPO's target margin between the chosen and the rejected answer's rewards (default
        0.5)
    reference: The reference model for DPO, IPO and GRPO's KL term (default: the model that training
        starts from)
    no_shared_prefixes: Compute a prompt again for each of its answers, instead of once for all of
        them
    reward: GRPO's rewards, which are added up. Each is exact, number, regex:PATTERN, or
        FILE.py:FUNCTION for a function with TRL's signature
    reward_weights: A factor for each entry of --reward (default: all 1)
    reward_timeout: How long one call of a Python reward may take (default 10m)
    loss_type: What divides GRPO's summed loss: the step's answer tokens (dapo), the answers times
        --max-new-tokens (dr_grpo), or each answer's own tokens and then the answers (grpo) (default
        dapo)
    scale_rewards: Divide each advantage by the standard deviation of its prompt's rewards, by that
        of the step's, or by nothing (default group)
    num_iterations: The number of optimizer steps on each batch of answers (default 1)
    epsilon: With --num-iterations, a token's probability ratio is clipped to within this much of 1
        (default 0.2)
    epsilon_high: Another bound for ratios above 1 (default: --epsilon)
    mask_truncated_completions: Leave the answers that --max-new-tokens cut off out of the loss
    log_completions: Write every answer that the model generates for a step to completions.jsonl in
        --output
    teacher: The model that --objective distill learns from. It must have the same tokens
    quantize_teacher: Quantise the teacher's linear weights to 4-bit NF4
    divergence: Distillation's loss: KL(teacher || student), or the reverse (default forward)
    on_policy: Distil on the student's own answers to the data's prompts
    eval_data: A validation set, evaluated before and after training. It takes the same forms as
        --data
    eval_split: Hold out this fraction of --data as the validation set, in place of --eval-data. A
        record's content decides whether it is held out
    eval_steps: Also evaluate the validation set this often, written as for --save-steps (default
        with --keep-best or --patience: --save-steps, else a tenth of the run)
    keep_best: Keep the checkpoint with the lowest validation loss or the highest reward, and export
        it as the final model
    patience: Stop early once N evaluations in a row have not improved the validation loss or reward
    output: The folder for the trained model, the checkpoints and the metrics. For generate, the
        JSON Lines file for the answers to --data
    overwrite: Replace an earlier run, or earlier answers, at --output
    export_dtype: The dtype of the exported model (default: that of --model, or the training dtype
        if that is more precise)
    no_export: Do not export the trained model at the end of the run
    save_steps: Save a checkpoint every N steps or every epoch, and after the last step, in place of
        the automatic checkpoints. A value below 1 is a fraction of all steps
    save_interval: Save an automatic checkpoint after this much time or after 500 steps, whichever
        comes first (default 30m)
    keep_last: Keep only the newest N checkpoints
    resume: Resume from zerotrain's checkpoint, with the settings that it records, or from
        DeepSpeed's. auto takes the newest complete checkpoint in --output, if there is one
    restart_data: When resuming with different data or another seed, start from the beginning of the
        data
    continue_data: When resuming with different data or another seed, continue at the same fraction
        of the epoch
    chat: Treat a prompt that is text as a user's message, and answer it through the chat template
    system: A system message to begin the chat with
    max_new_tokens: The maximum number of tokens to generate (default: the model's
        generation_config.json, else 128, or 2048 for an answer in a chat; in training, 512)
    num_generations: How many answers to sample for each prompt (default 1, or 8 for GRPO)
    temperature: The sampling temperature; 0 is greedy (default: the model's generation_config.json,
        else greedy, or 1 with another flag that needs sampling). In training it is 1 by default,
        and also divides the logits in the loss
    top_k: Sample only from the N most probable tokens; 0 takes all
    top_p: Nucleus sampling: sample only from the most probable tokens whose probabilities add up to
        P
    min_p: Sample only from the tokens that are at least P times as probable as the most probable
        one
    repetition_penalty: Make the tokens of the prompt and of the answer so far less likely, as
        transformers does; 1 changes nothing
    stop: End an answer before any of these texts
    max_sequences: The most answers that a rank, or at stage 3 a group of ranks, works on at once
        (default: chosen from the free memory)
    cache_tokens: The most tokens in the KV cache (default: chosen from the free memory)
    dtype: The dtype to compute in. It overrides the config's bf16, fp16 and torch_autocast
    seed: The random seed for shuffling, weight initialisation and sampling (default 42)
    micro_batch: The micro-batch size on each rank. The batch size is this times --grad-accum times
        the ranks. With memory left over, several micro-batches run as one pass (see --pass-tokens)
    grad_accum: Gradient accumulation: the number of micro-batches on each rank in an optimizer step
    pass_tokens: The maximum number of tokens that a rank puts through the model in one pass (a
        forward and its backward). 0 runs each micro-batch as its own pass (default: chosen from the
        free memory)
    tile_tokens: With --recompute, the maximum number of tokens in a tile, which is the part of a
        pass that a layer computes at once (default: chosen from the free memory)
    head_rows: The maximum number of tokens whose logits the LM head computes at once (default: 512
        or more; on a GPU, chosen from the free memory)
    max_steps: The number of optimizer steps, over as many epochs as they take. It overrides
        --epochs
    epochs: The number of epochs to train for, which may be fractional (default 1)
    lr: The peak learning rate. For preference training and GRPO it defaults to 1e-6, or to 1e-5
        with LoRA, instead of the usual value (default 5e-05)
    scheduler: The learning-rate schedule: one of these three of the Trainer's, or a DeepSpeed
        scheduler such as WarmupDecayLR (default: a constant learning rate)
    warmup_steps: The number of learning-rate warm-up steps. A value below 1 is a fraction of all
        steps
    weight_decay: The optimizer's weight decay (default 0, or 0.01 with torch_adam)
    spare_biases_and_norms: Exclude biases and norm weights from weight decay, as the Trainer does
        (the default if the config has no optimizer section)
    no_dropout: Turn off the model's dropout and LoRA dropout
    router_aux_loss: The coefficient of an MoE model's load-balancing loss (default: from the
        model's config.json)
    lora_rank: Train LoRA adapters of this rank, and freeze the base model
    lora_alpha: LoRA's alpha: an adapter's output is scaled by alpha / rank (default: twice the
        rank)
    lora_targets: The modules that get LoRA adapters, as in q_proj,v_proj, or peft for those that
        PEFT would choose (default: every linear module of the layers)
    use_rslora: Rank-stabilised LoRA: divide alpha by the square root of the rank
    lora_dropout: The dropout probability for the LoRA adapters' inputs (default 0, or that of a
        loaded adapter)
    modules_to_save: With LoRA, modules to train in full and save with the adapter, as in lm_head
    trainable_tokens: With LoRA, token ids whose rows of the embedding and the LM head are trained
        too (default: the special tokens of a chat template that is new to the model)
    freeze: Freeze the parameters whose names contain a match of any of these regular expressions
    quantize_base: Quantise the layers' frozen linear weights to 4-bit NF4. With --lora-rank, this
        is QLoRA
    fp8: Run the matmuls of the layers' linear modules in FP8. It needs bf16, and a GPU of compute
        capability 8.9 or more
    optimizer_bits: Keep the optimizer's moments in 8 bits, which halves its state (default: 32,
        unless the optimizer's name ends in 8bit)
    recompute: Activation (gradient) checkpointing: recompute each layer in backward instead of
        keeping its activations
    recompute_level: What activation checkpointing recomputes: nothing, only norms and activation
        functions (elementwise), or each layer as --recompute does (block)
    auto_fit: Switch to the fastest settings that fit and train the same model: the ZeRO stage, the
        parallelism, offload, recomputation and the micro-batch size
    no_fit_check: Start even if the run is not expected to fit in memory
    gpu_memory: The GPU memory that each rank may use, as in 24GB (default: what is free)
    host_memory: The RAM that the ranks of a host may use together, as in 128GB (default: what is
        free)
    stage: The ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.
        Without --config the default is 3, and with a config that names no stage it is 0 (default 0)
    shard_size: Hybrid sharding: shard within groups of N data-parallel ranks, such as one host's,
        and replicate across the groups (default: shard across all ranks)
    nproc: The number of ranks (processes) on this host (default: one for each visible GPU, else 1)
    device: The device that the ranks compute on. auto takes GPUs if any are visible
    threads: The number of CPU threads for each rank (default: the cores, divided among the host's
        ranks)
    backend: The communication backend. shm is zerotrain's shared-memory transport within a host
    include: Use only these GPUs, numbered as nvidia-smi shows them. With --hostfile, use only these
        hosts and GPUs, as in host1@host2:0,2
    exclude: Use all but these GPUs, or with --hostfile all but these hosts and GPUs. They are
        written as for --include
    auto_free_gpus: Use only the GPUs that are idle (see --free-gpu-mem-mb). AUTO_FREE_GPUS=1 does
        the same
    free_gpu_mem_mb: With --auto-free-gpus, a GPU counts as idle if less than this many MiB are in
        use. FREE_GPU_MEM_MB also sets it (default 500)
    wait_for_gpus: Wait up to this long for enough idle GPUs, as in 2h. It implies --auto-free-gpus
    dry_run: Show which GPU each rank would use, and exit without starting any
    nnodes: The number of hosts (nodes) in the job. Without --hostfile, run the command on each of
        them (default 1)
    hostfile: Start the job over ssh on the hosts in this file, which has DeepSpeed's lines such as
        `host1 slots=8`
    ssh_port: The port at which ssh reaches the hosts of --hostfile (default: as ssh is configured)
    node_rank: This host's index among the --nnodes hosts, from 0
    master_addr: The address of the host with --node-rank 0
    master_port: The rendezvous port on host 0 (default: a free port, or 29500 with several hosts)
    join_timeout: How long to wait at start-up for all ranks to join (default 10m)
    timeout: How long ranks wait while none of them makes progress, before the job fails as stuck
        (default 10m)
    heartbeat_timeout: How long another host may send no heartbeat before the job fails (default 6s)
    max_restarts: After a rank fails, resume from the last checkpoint up to N times (default 0)
    report_to: Also log the metrics to Weights & Biases or MLflow, through their Python clients
    trace: Write a timeline of every rank's streams to this file, as a Chrome trace for Perfetto
    peak_tflops: One rank's peak TFLOP/s, which MFU is measured against (default: the GPU's
        published peak, else the measured speed of a large matmul)
    share_gpus: Allow several ranks on one GPU, which is slow
    attention: The GPU attention kernel for samples of equal length. auto times both at start-up and
        takes the faster
    no_fused_kernels: Replace every fused kernel with its plain ATen reference implementation
    stress_streams: On CPU ranks, expose races: delay streams at random from this seed, and poison
        released buffers
    throttle_copies: On CPU ranks, limit offload copies to the host to this many bytes a second
    blocking_copies: Wait for each offload copy to the host, instead of overlapping it with compute
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    from_scratch: bool | None
    add_tokens: str | Sequence[str] | None
    eos_token: str | None
    data: Data | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    skip_bad_records: bool | None
    data_weights: str | float | Sequence[str | float] | None
    data_cache: Name | None
    chat_template: Name | None
    chat_template_text: str | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_dtype: str | None
    packing: bool | None
    seq_len: int | None
    too_long: str | None
    cut_texts: bool | None
    train_on: str | None
    no_shuffle: bool | None
    objective: str | None
    beta: float | None
    simpo_gamma: float | None
    reference: Name | None
    no_shared_prefixes: bool | None
    reward: Reward | Sequence[Reward] | None
    reward_weights: str | float | Sequence[str | float] | None
    reward_timeout: str | float | None
    loss_type: str | None
    scale_rewards: str | None
    num_iterations: int | None
    epsilon: float | None
    epsilon_high: float | None
    mask_truncated_completions: bool | None
    log_completions: bool | None
    teacher: Name | None
    quantize_teacher: str | None
    divergence: str | None
    on_policy: bool | None
    eval_data: Data | None
    eval_split: float | None
    eval_steps: float | str | None
    keep_best: bool | None
    patience: int | None
    output: Name | None
    overwrite: bool | None
    export_dtype: str | None
    no_export: bool | None
    save_steps: float | str | None
    save_interval: str | float | None
    keep_last: int | None
    resume: Name | None
    restart_data: bool | None
    continue_data: bool | None
    chat: bool | None
    system: str | None
    max_new_tokens: int | None
    num_generations: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    max_sequences: int | None
    cache_tokens: int | None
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
    use_rslora: bool | None
    lora_dropout: float | None
    modules_to_save: str | Sequence[str] | None
    trainable_tokens: str | float | Sequence[str | float] | None
    freeze: str | Sequence[str] | None
    quantize_base: str | None
    fp8: bool | None
    optimizer_bits: int | None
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
    exclude: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    hostfile: Name | None
    ssh_port: int | None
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

    config: A DeepSpeed JSON config, or TRL's YAML or JSON file of the Trainer's arguments
    set: Override any config key, such as zero_optimization.stage=3
    model: The model to load: a Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: The model's branch, tag or commit on the hub (default: the one that an adapter or a
        checkpoint records, else main)
    adapter: A PEFT adapter or a LoRA checkpoint to load on top of --model
    data: The dataset: files, globs, folders, or a hub dataset as org/name[:config][:split]. Files
        may be JSON, Parquet, Arrow, CSV, text or token ids
    columns: Map the fields that zerotrain reads to your dataset's columns, as in
        prompt=question,completion=answer
    skip_bad_records: Skip and count the records that cannot be used, instead of stopping with an
        error
    data_cache: The folder that caches tokenised data (default ~/.cache/zerotrain/tokens)
    chat_template: The chat template to use in place of the model's own: chatml, or a Jinja file
    chat_template_text: The same, given as the template's text
    chat_template_kwargs: Variables to pass to the chat template, as in '{"enable_thinking": false}'
    token_dtype: NumPy's name for the integer type of the token ids in .bin files, such as uint16
        (default: from the file's header, else from the vocabulary size)
    packing: Pack several whole records into each sample of up to --seq-len tokens. Attention does
        not cross between records
    seq_len: The maximum number of tokens in a sample (default: 2048 for plain text and for
        --packing; chats are not truncated)
    too_long: Truncate (cut) or skip (drop) the chats and completions that are too long (default:
        cut if --seq-len is given, else stop with an error)
    cut_texts: Treat a record's text that is too long as a chat is treated, instead of splitting it
        into several samples
    train_on: Which tokens count in the loss: only the answers, all but a record's separate prompt
        as in TRL, or all tokens (default answers)
    objective: What the model learns from: given answers (sft), pairs of chosen and rejected answers
        (dpo, ipo, simpo, apo_zero), rewards for its own answers (grpo), or a teacher's distribution
        (distill) (default sft)
    beta: The beta of the DPO, IPO or SimPO loss, which scales the implicit rewards (default 0.1, or
        2 for simpo). For GRPO, the weight of the KL term (default 0)
    simpo_gamma: SimPO's target margin between the chosen and the rejected answer's rewards (default
        0.5)
    reference: The reference model for DPO, IPO and GRPO's KL term (default: the model that training
        starts from)
    no_shared_prefixes: Compute a prompt again for each of its answers, instead of once for all of
        them
    chat: Treat a prompt that is text as a user's message, and answer it through the chat template
    system: A system message to begin the chat with
    metric: Generate answers, and score them against each record's own: by their whole text, or by
        their final number
    max_new_tokens: The maximum number of tokens to generate (default: the model's
        generation_config.json, else 128, or 2048 for an answer in a chat; in training, 512)
    num_generations: How many answers to sample for each prompt (default 1, or 8 for GRPO)
    temperature: The sampling temperature; 0 is greedy (default: the model's generation_config.json,
        else greedy, or 1 with another flag that needs sampling). In training it is 1 by default,
        and also divides the logits in the loss
    top_k: Sample only from the N most probable tokens; 0 takes all
    top_p: Nucleus sampling: sample only from the most probable tokens whose probabilities add up to
        P
    min_p: Sample only from the tokens that are at least P times as probable as the most probable
        one
    repetition_penalty: Make the tokens of the prompt and of the answer so far less likely, as
        transformers does; 1 changes nothing
    stop: End an answer before any of these texts
    max_sequences: The most answers that a rank, or at stage 3 a group of ranks, works on at once
        (default: chosen from the free memory)
    cache_tokens: The most tokens in the KV cache (default: chosen from the free memory)
    dtype: The dtype to compute in. It overrides the config's bf16, fp16 and torch_autocast
    seed: The random seed for shuffling, weight initialisation and sampling (default 42)
    micro_batch: The micro-batch size on each rank. The batch size is this times --grad-accum times
        the ranks. With memory left over, several micro-batches run as one pass (see --pass-tokens)
    pass_tokens: The maximum number of tokens that a rank puts through the model in one pass (a
        forward and its backward). 0 runs each micro-batch as its own pass (default: chosen from the
        free memory)
    quantize_base: Quantise the layers' frozen linear weights to 4-bit NF4. With --lora-rank, this
        is QLoRA
    no_fit_check: Start even if the run is not expected to fit in memory
    gpu_memory: The GPU memory that each rank may use, as in 24GB (default: what is free)
    host_memory: The RAM that the ranks of a host may use together, as in 128GB (default: what is
        free)
    stage: The ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.
        Without --config the default is 3, and with a config that names no stage it is 0 (default 0)
    shard_size: Hybrid sharding: shard within groups of N data-parallel ranks, such as one host's,
        and replicate across the groups (default: shard across all ranks)
    nproc: The number of ranks (processes) on this host (default: one for each visible GPU, else 1)
    device: The device that the ranks compute on. auto takes GPUs if any are visible
    threads: The number of CPU threads for each rank (default: the cores, divided among the host's
        ranks)
    backend: The communication backend. shm is zerotrain's shared-memory transport within a host
    include: Use only these GPUs, numbered as nvidia-smi shows them. With --hostfile, use only these
        hosts and GPUs, as in host1@host2:0,2
    exclude: Use all but these GPUs, or with --hostfile all but these hosts and GPUs. They are
        written as for --include
    auto_free_gpus: Use only the GPUs that are idle (see --free-gpu-mem-mb). AUTO_FREE_GPUS=1 does
        the same
    free_gpu_mem_mb: With --auto-free-gpus, a GPU counts as idle if less than this many MiB are in
        use. FREE_GPU_MEM_MB also sets it (default 500)
    wait_for_gpus: Wait up to this long for enough idle GPUs, as in 2h. It implies --auto-free-gpus
    dry_run: Show which GPU each rank would use, and exit without starting any
    nnodes: The number of hosts (nodes) in the job. Without --hostfile, run the command on each of
        them (default 1)
    hostfile: Start the job over ssh on the hosts in this file, which has DeepSpeed's lines such as
        `host1 slots=8`
    ssh_port: The port at which ssh reaches the hosts of --hostfile (default: as ssh is configured)
    node_rank: This host's index among the --nnodes hosts, from 0
    master_addr: The address of the host with --node-rank 0
    master_port: The rendezvous port on host 0 (default: a free port, or 29500 with several hosts)
    join_timeout: How long to wait at start-up for all ranks to join (default 10m)
    timeout: How long ranks wait while none of them makes progress, before the job fails as stuck
        (default 10m)
    heartbeat_timeout: How long another host may send no heartbeat before the job fails (default 6s)
    share_gpus: Allow several ranks on one GPU, which is slow
    no_fused_kernels: Replace every fused kernel with its plain ATen reference implementation
    stress_streams: On CPU ranks, expose races: delay streams at random from this seed, and poison
        released buffers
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
    chat_template_text: str | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_dtype: str | None
    packing: bool | None
    seq_len: int | None
    too_long: str | None
    cut_texts: bool | None
    train_on: str | None
    objective: str | None
    beta: float | None
    simpo_gamma: float | None
    reference: Name | None
    no_shared_prefixes: bool | None
    chat: bool | None
    system: str | None
    metric: str | None
    max_new_tokens: int | None
    num_generations: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    max_sequences: int | None
    cache_tokens: int | None
    dtype: str | None
    seed: int | None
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
    exclude: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    hostfile: Name | None
    ssh_port: int | None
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

    config: A DeepSpeed JSON config, or TRL's YAML or JSON file of the Trainer's arguments
    set: Override any config key, such as zero_optimization.stage=3
    model: The model to load: a Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: The model's branch, tag or commit on the hub (default: the one that an adapter or a
        checkpoint records, else main)
    adapter: A PEFT adapter or a LoRA checkpoint to load on top of --model
    data: The dataset: files, globs, folders, or a hub dataset as org/name[:config][:split]. Files
        may be JSON, Parquet, Arrow, CSV, text or token ids
    columns: Map the fields that zerotrain reads to your dataset's columns, as in
        prompt=question,completion=answer
    skip_bad_records: Skip and count the records that cannot be used, instead of stopping with an
        error
    chat_template: The chat template to use in place of the model's own: chatml, or a Jinja file
    chat_template_kwargs: Variables to pass to the chat template, as in '{"enable_thinking": false}'
    output: The folder for the trained model, the checkpoints and the metrics. For generate, the
        JSON Lines file for the answers to --data
    overwrite: Replace an earlier run, or earlier answers, at --output
    prompt: The text to continue
    chat: Treat a prompt that is text as a user's message, and answer it through the chat template
    system: A system message to begin the chat with
    max_new_tokens: The maximum number of tokens to generate (default: the model's
        generation_config.json, else 128, or 2048 for an answer in a chat; in training, 512)
    num_generations: How many answers to sample for each prompt (default 1, or 8 for GRPO)
    temperature: The sampling temperature; 0 is greedy (default: the model's generation_config.json,
        else greedy, or 1 with another flag that needs sampling). In training it is 1 by default,
        and also divides the logits in the loss
    top_k: Sample only from the N most probable tokens; 0 takes all
    top_p: Nucleus sampling: sample only from the most probable tokens whose probabilities add up to
        P
    min_p: Sample only from the tokens that are at least P times as probable as the most probable
        one
    repetition_penalty: Make the tokens of the prompt and of the answer so far less likely, as
        transformers does; 1 changes nothing
    stop: End an answer before any of these texts
    max_sequences: The most answers that a rank, or at stage 3 a group of ranks, works on at once
        (default: chosen from the free memory)
    cache_tokens: The most tokens in the KV cache (default: chosen from the free memory)
    dtype: The dtype to compute in. It overrides the config's bf16, fp16 and torch_autocast
    seed: The random seed for shuffling, weight initialisation and sampling (default 42)
    pass_tokens: The maximum number of tokens that a rank puts through the model in one pass (a
        forward and its backward). 0 runs each micro-batch as its own pass (default: chosen from the
        free memory)
    quantize_base: Quantise the layers' frozen linear weights to 4-bit NF4. With --lora-rank, this
        is QLoRA
    no_fit_check: Start even if the run is not expected to fit in memory
    gpu_memory: The GPU memory that each rank may use, as in 24GB (default: what is free)
    host_memory: The RAM that the ranks of a host may use together, as in 128GB (default: what is
        free)
    stage: The ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.
        Without --config the default is 3, and with a config that names no stage it is 0 (default 0)
    shard_size: Hybrid sharding: shard within groups of N data-parallel ranks, such as one host's,
        and replicate across the groups (default: shard across all ranks)
    nproc: The number of ranks (processes) on this host (default: one for each visible GPU, else 1)
    device: The device that the ranks compute on. auto takes GPUs if any are visible
    threads: The number of CPU threads for each rank (default: the cores, divided among the host's
        ranks)
    backend: The communication backend. shm is zerotrain's shared-memory transport within a host
    include: Use only these GPUs, numbered as nvidia-smi shows them. With --hostfile, use only these
        hosts and GPUs, as in host1@host2:0,2
    exclude: Use all but these GPUs, or with --hostfile all but these hosts and GPUs. They are
        written as for --include
    auto_free_gpus: Use only the GPUs that are idle (see --free-gpu-mem-mb). AUTO_FREE_GPUS=1 does
        the same
    free_gpu_mem_mb: With --auto-free-gpus, a GPU counts as idle if less than this many MiB are in
        use. FREE_GPU_MEM_MB also sets it (default 500)
    wait_for_gpus: Wait up to this long for enough idle GPUs, as in 2h. It implies --auto-free-gpus
    dry_run: Show which GPU each rank would use, and exit without starting any
    nnodes: The number of hosts (nodes) in the job. Without --hostfile, run the command on each of
        them (default 1)
    hostfile: Start the job over ssh on the hosts in this file, which has DeepSpeed's lines such as
        `host1 slots=8`
    ssh_port: The port at which ssh reaches the hosts of --hostfile (default: as ssh is configured)
    node_rank: This host's index among the --nnodes hosts, from 0
    master_addr: The address of the host with --node-rank 0
    master_port: The rendezvous port on host 0 (default: a free port, or 29500 with several hosts)
    join_timeout: How long to wait at start-up for all ranks to join (default 10m)
    timeout: How long ranks wait while none of them makes progress, before the job fails as stuck
        (default 10m)
    heartbeat_timeout: How long another host may send no heartbeat before the job fails (default 6s)
    share_gpus: Allow several ranks on one GPU, which is slow
    no_fused_kernels: Replace every fused kernel with its plain ATen reference implementation
    stress_streams: On CPU ranks, expose races: delay streams at random from this seed, and poison
        released buffers
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    data: Data | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    skip_bad_records: bool | None
    chat_template: Name | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    output: Name | None
    overwrite: bool | None
    prompt: str | Sequence[Any] | None
    chat: bool | None
    system: str | None
    max_new_tokens: int | None
    num_generations: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    max_sequences: int | None
    cache_tokens: int | None
    dtype: str | None
    seed: int | None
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
    exclude: str | float | None
    auto_free_gpus: bool | None
    free_gpu_mem_mb: int | None
    wait_for_gpus: str | float | None
    dry_run: bool | None
    nnodes: int | None
    hostfile: Name | None
    ssh_port: int | None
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

    dtype: The dtype of the written model (default: the smallest that preserves what was trained)
    model: The base model, if it has moved; or the model to take config.json and the tokenizer from
    revision: The base model's branch, tag or commit on the hub (default: the one that the
        checkpoint or adapter records)
    adapter_only: Write a LoRA checkpoint as a PEFT adapter, instead of merging it
    max_shard_size: The maximum size of a weights file, unless one tensor is larger (default 5GB)
    overwrite: Replace a model that zerotrain wrote earlier in the output folder
    """

    dtype: str | None
    model: Name | None
    revision: str | None
    adapter_only: bool | None
    max_shard_size: str | float | None
    overwrite: bool | None


class Inspect(TypedDict, total=False):
    """Keywords:

    verify: Check every byte against the checksums
    """

    verify: bool | None


class Preview(TypedDict, total=False):
    """Keywords:

    config: A DeepSpeed JSON config, or TRL's YAML or JSON file of the Trainer's arguments
    set: Override any config key, such as zero_optimization.stage=3
    samples: The number of samples to show (default 3)
    model: The model to load: a Hugging Face folder, a hub name, a PEFT adapter or a checkpoint
    revision: The model's branch, tag or commit on the hub (default: the one that an adapter or a
        checkpoint records, else main)
    adapter: A PEFT adapter or a LoRA checkpoint to load on top of --model
    add_tokens: Special tokens to add to the tokenizer. Their embeddings start at the mean of the
        existing ones
    eos_token: Another end-of-text token for the tokenizer, such as the one that ends a new
        template's turns
    columns: Map the fields that zerotrain reads to your dataset's columns, as in
        prompt=question,completion=answer
    skip_bad_records: Skip and count the records that cannot be used, instead of stopping with an
        error
    data_cache: The folder that caches tokenised data (default ~/.cache/zerotrain/tokens)
    chat_template: The chat template to use in place of the model's own: chatml, or a Jinja file
    chat_template_text: The same, given as the template's text
    chat_template_kwargs: Variables to pass to the chat template, as in '{"enable_thinking": false}'
    token_dtype: NumPy's name for the integer type of the token ids in .bin files, such as uint16
        (default: from the file's header, else from the vocabulary size)
    packing: Pack several whole records into each sample of up to --seq-len tokens. Attention does
        not cross between records
    seq_len: The maximum number of tokens in a sample (default: 2048 for plain text and for
        --packing; chats are not truncated)
    too_long: Truncate (cut) or skip (drop) the chats and completions that are too long (default:
        cut if --seq-len is given, else stop with an error)
    cut_texts: Treat a record's text that is too long as a chat is treated, instead of splitting it
        into several samples
    train_on: Which tokens count in the loss: only the answers, all but a record's separate prompt
        as in TRL, or all tokens (default answers)
    objective: What the model learns from: given answers (sft), pairs of chosen and rejected answers
        (dpo, ipo, simpo, apo_zero), rewards for its own answers (grpo), or a teacher's distribution
        (distill) (default sft)
    on_policy: Distil on the student's own answers to the data's prompts
    chat: Treat a prompt that is text as a user's message, and answer it through the chat template
    system: A system message to begin the chat with
    """

    config: Name | Mapping[str, Any] | None
    set: str | Sequence[str] | Mapping[str, Any] | None
    samples: str | None
    model: Name | None
    revision: str | None
    adapter: Name | None
    add_tokens: str | Sequence[str] | None
    eos_token: str | None
    columns: str | Sequence[str] | Mapping[str, str] | None
    skip_bad_records: bool | None
    data_cache: Name | None
    chat_template: Name | None
    chat_template_text: str | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_dtype: str | None
    packing: bool | None
    seq_len: int | None
    too_long: str | None
    cut_texts: bool | None
    train_on: str | None
    objective: str | None
    on_policy: bool | None
    chat: bool | None
    system: str | None


class Plan(Train, total=False):
    """Keywords:

    generate: Plan generate instead of train, for many prompts of --seq-len tokens
    gpu: Plan for this kind of GPU, such as h100, a100, l40s, rtx4090 or t4 (default: this machine)
    """

    generate: bool | None
    gpu: str | None
