"""Ask about a photo: python examples/photo.py FILE [QUESTION]"""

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
question = " ".join(sys.argv[2:]) or "Describe this picture in one sentence."
# Send the file as it is. The server finds its format, turns it upright and sizes it.
url = "data:image/*;base64," + base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()

parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]
response = client.responses.create(
    model="auto",  # The first model that takes images.
    input=[{"role": "user", "content": parts}],
    temperature=0,
    max_output_tokens=100,
)
print(response.output_text.strip())
