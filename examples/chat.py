"""Stream a reply: python examples/chat.py [QUESTION]"""

import os
import sys

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("BEAMSPLIT_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)
question = " ".join(sys.argv[1:]) or "What is the capital of France?"

stream = client.chat.completions.create(
    model="auto",
    messages=[{"role": "user", "content": question}],
    temperature=0,
    max_completion_tokens=200,
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
