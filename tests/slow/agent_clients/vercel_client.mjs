// One turn of the Vercel AI SDK on its default settings. The history is kept in a file between runs.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { HISTORY, QUESTION, STREAM } = process.env;
const messages = existsSync(HISTORY) ? JSON.parse(readFileSync(HISTORY)) : [];
messages.push({ role: "user", content: QUESTION });

const weather = tool({
  description: "Get the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `It is snowing in ${city}.`,
});
const options = { model: openai("forecaster"), messages, tools: { weather }, stopWhen: stepCountIs(3) };
const result = STREAM ? streamText(options) : await generateText(options);

const text = await result.text;
writeFileSync(HISTORY, JSON.stringify([...messages, ...(await result.response).messages]));
const { input } = (await result.request).body;
console.log(JSON.stringify({ text, references: input.filter((item) => item.type === "item_reference").length }));
