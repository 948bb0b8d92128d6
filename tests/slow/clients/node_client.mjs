// Uses OpenAI's Node SDK and its helpers, and prints what came back as JSON.
import OpenAI from "openai";
import { zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI({ baseURL: process.env.BEAMSPLIT_URL, apiKey: process.env.BEAMSPLIT_API_KEY });
const Place = z.object({ city: z.enum(["Oslo", "Paris", "Rome"]) });
const text = { model: "text", temperature: 0 };
const input = "What is the capital of France?";
const messages = [{ role: "user", content: input }];

const chat = await client.chat.completions.stream({ ...text, messages, max_tokens: 20 }).finalContent();
const response = await client.responses.stream({ ...text, input, max_output_tokens: 20 }).finalResponse();
const parsedChat = await client.chat.completions.parse({
  ...text, messages, response_format: zodResponseFormat(Place, "place"),
});
const parsedResponse = await client.responses.parse({
  ...text, input, text: { format: zodTextFormat(Place, "place") },
});
const called = await client.responses.stream({
  ...text,
  input: "What is the weather in Rome?",
  tools: [{ type: "function", name: "weather", strict: true, parameters: z.toJSONSchema(Place) }],
  tool_choice: { type: "function", name: "weather" },
}).finalResponse();
const completion = await client.completions.create({ ...text, prompt: "The capital of France is", max_tokens: 1 });
const refusal = await client.responses.create({ ...text, input, n: 2 }).catch((error) => error);

console.log(JSON.stringify({
  chat,
  response: response.output[0].content[0].text,
  parsed: [parsedChat.choices[0].message.parsed, parsedResponse.output_parsed],
  call: called.output[0].parsed_arguments,
  completion: completion.choices[0].text,
  refusal: [refusal.status, refusal.param],
}));
