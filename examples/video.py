"""Ask about a clip: python examples/video.py FILE [QUESTION]

The server needs a model that takes video, such as Qwen2-VL in serve_config.yaml.
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

if len(sys.argv) < 2:
    sys.exit(__doc__)

client = OpenAI(
    base_url=os.environ.get("BEAMSPLIT_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)
question = " ".join(sys.argv[2:]) or "What happens in this clip?"
url = "data:video/*;base64," + base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()

clip = {"type": "video_url", "video_url": {"url": url, "fps": 1, "max_frames": 16}}
reply = client.chat.completions.create(
    model="auto",  # The first model that takes video.
    messages=[{"role": "user", "content": [clip, {"type": "text", "text": question}]}],
    max_completion_tokens=100,
)
print(reply.choices[0].message.content)
print(f"({reply.model} read {reply.usage.prompt_tokens} tokens)")
