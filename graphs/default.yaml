# What `beamsplit serve` runs when given nothing: two small models that any laptop can hold.
# Nothing reserves a CPU, so that four deployments fit on two cores.
applications:
  - name: beamsplit
    import_path: graphs.app:build
    args:
      ingress:
        resources: {cpus: 0}
      media:
        resources: {cpus: 0}
      models:
        - name: text
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          engine: transformers
          resources: {cpus: 0}
          # Models this small talk nonsense when sampled, and may loop when not.
          sampling: {temperature: 0, max_tokens: 1024}
        - name: vision
          source: HuggingFaceTB/SmolVLM-256M-Instruct
          engine: transformers
          resources: {cpus: 0}
          sampling: {temperature: 0, max_tokens: 1024}
          engine_args:
            # One 512 px tile. The model's default of 17 takes half a minute on a CPU.
            mm_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
