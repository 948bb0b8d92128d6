"""Get a reply that always fits a Pydantic model: python examples/structured_output.py"""

import os

from openai import OpenAI
from pydantic import BaseModel

client = OpenAI(
    base_url=os.environ.get("BEAMSPLIT_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)


class Person(BaseModel):
    name: str
    age: int


response = client.responses.parse(
    model="auto",
    instructions="Give the person's name and age as JSON.",
    input="Ada is 36 years old.",
    text_format=Person,
    temperature=0,
    max_output_tokens=100,
)
print(repr(response.output_parsed))
