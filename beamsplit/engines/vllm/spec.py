"""What the vLLM engine can do."""

from beamsplit.capabilities import ALL_TASKS, EngineSpec

SPEC = EngineSpec(
    "beamsplit.engines.vllm.engine:VllmEngine",
    extra="vllm",
    unsupported=frozenset({"best_of"}),
    tasks=ALL_TASKS,
    pooling_path="beamsplit.engines.vllm.pooling:VllmPoolingEngine",
    takes_custom_models=False,
    takes_adapters=True,
    batches_images=False,
    reserves_gpus=True,
    spans_nodes=True,
    picks_capacity=True,
    sets_threads=True,
    check_checkpoint="beamsplit.engines.vllm.checks:find_unknown_architecture",
    fixes_lora_at_start=True,
    check="beamsplit.engines.vllm.checks:mistakes",
)
