# All three kinds of model on one 24 GB GPU:  beamsplit serve --config examples/one_gpu.yaml
# Each vLLM engine may use 90% of its share. The weights take about 3.1, 4.4 and 1.8 GB.
applications:
  - name: beamsplit
    import_path: graphs.app:build
    args:
      ingress:
        resources: {cpus: 0.5}
      media:
        resources: {cpus: 0.5}
      models:
        - name: text
          source: Qwen/Qwen2.5-1.5B-Instruct
          engine: vllm
          resources: {gpus: 0.3}
          engine_args: {max_model_len: 8192, max_num_seqs: 32}
        - name: qwen2-vl
          source: Qwen/Qwen2-VL-2B-Instruct
          engine: vllm
          resources: {gpus: 0.42}
          engine_args: {max_model_len: 8192, max_num_seqs: 16}
          media: {max_video_tokens: 4096}
        - name: llava
          source: llava-hf/llava-onevision-qwen2-0.5b-ov-hf
          engine: vllm
          resources: {gpus: 0.28}
          engine_args: {max_model_len: 8192, max_num_seqs: 8}
          media: {max_video_tokens: 4096}
