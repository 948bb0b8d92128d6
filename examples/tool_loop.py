"""Run a model's tool calls until it answers: python examples/tool_loop.py"""

import json
import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("BEAMSPLIT_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)


def get_weather(city):
    return f"It is sunny and 21 degrees in {city}."


city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
spec = {"name": "get_weather", "description": "Get a city's weather.", "parameters": city}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

for turn in range(5):
    reply = client.chat.completions.create(
        model="auto",
        messages=messages,
        tools=[{"type": "function", "function": spec}],
        tool_choice="auto" if turn else "required",  # A small model rarely calls unprompted.
        temperature=0,
        max_completion_tokens=200,
    )
    message = reply.choices[0].message
    if reply.choices[0].finish_reason != "tool_calls":
        break
    messages.append(message)
    for call in message.tool_calls:
        print(f"{call.function.name}({call.function.arguments})")
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    # A model that was trained on tools needs no such nudge. The default one may call again.
    messages.append({"role": "user", "content": "Describe that weather in one sentence."})
print(message.content)
