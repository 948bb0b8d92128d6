# Three small models for ask.py, which any laptop can hold:
#   beamsplit serve --config examples/ask_pdfs/config.yaml
applications:
  - name: beamsplit
    import_path: graphs.app:build
    args:
      ingress:
        resources: {cpus: 0}
      media:
        resources: {cpus: 0}
      models:
        - name: embed
          source: sentence-transformers/all-MiniLM-L6-v2
          engine: transformers
          resources: {cpus: 0}
        - name: rerank
          source: cross-encoder/ms-marco-MiniLM-L6-v2
          engine: transformers
          resources: {cpus: 0}
        - name: answer
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          engine: transformers
          resources: {cpus: 0}
