# A text model and two vision models, each on a 24 GB GPU. LLaVA sleeps when it is not used.
args:
  models:
    - {name: text, source: Qwen/Qwen2.5-7B-Instruct, engine_args: {max_model_len: 16384}}
    - {name: qwen2-vl, source: Qwen/Qwen2-VL-2B-Instruct, engine_args: {max_model_len: 32768}}
    - {name: llava, source: llava-hf/llava-v1.6-mistral-7b-hf, engine_args: {max_model_len: 16384}}
scaling:
  llava: {min_replicas: 0}
