"""The OpenAPI document's groups of paths, and its text for the fields that have none of their own.

A field has one meaning in every protocol that takes it, so each is described once.
"""

# Each group's prefixes.
GROUPS = {
    "Chat and completions": ("/v1/chat", "/v1/completions", "/tokenize", "/detokenize"),
    "Responses": ("/v1/responses",),
    "Anthropic's Messages": ("/v1/messages",),
    "Embeddings and rerank": ("/v1/embeddings", "/v1/rerank", "/v2/rerank"),
    "Batches and files": ("/v1/files", "/v1/batches", "/v1/messages/batches"),
    "Models, health and usage": ("/v1/models", "/health", "/status", "/version", "/usage"),
    "Pages": ("/",),
}
SAMPLING = {
    "n": "How many choices to write.",
    "temperature": "How random the reply is. 0 always takes the likeliest token.",
    "top_p": "Samples only from the likeliest tokens that add up to this probability.",
    "top_k": "Samples only from this many of the likeliest tokens.",
    "min_p": "Drops the tokens that are less likely than this share of the likeliest.",
    "seed": "Makes sampling repeatable.",
    "presence_penalty": "Above 0, discourages every token that the reply already has.",
    "frequency_penalty": "Above 0, discourages a token more each time that the reply has it.",
    "repetition_penalty": "Above 1, discourages the tokens of the prompt and the reply.",
    "logit_bias": "An amount from -100 to 100 to add to the logit of each token id.",
    "allowed_token_ids": "The only tokens that the reply may have.",
    "bad_words": "Words that the reply may not have, in exactly this spelling.",
}
ENDING = {
    "max_completion_tokens": "The most tokens to write. It wins over `max_tokens`.",
    "max_output_tokens": "The most tokens to write, reasoning included.",
    "min_tokens": "No stop token or stop string counts before this many tokens.",
    "stop": "The reply ends before the first of these strings.",
    "stop_sequences": "The reply ends before the first of these strings.",
    "stop_token_ids": "Tokens that end the reply, beside the model's own.",
    "ignore_eos": "The model's own stop tokens do not end the reply.",
    "include_stop_str_in_output": "Keeps the stop string or token in the text.",
    "repetition_detection": "Ends a reply that repeats a run of tokens.",
}
PROMPT = {
    "model": "A model's name or alias.",
    "messages": "The conversation so far.",
    "system": "Instructions that come before the conversation.",
    "instructions": "A system message for this response alone.",
    "previous_response_id": "A stored response whose conversation this one continues.",
    "documents": "Sources for the reply, for a chat template that has a place for them.",
    "input_ids": "Token ids that the model reads in place of the rendered messages.",
    "tokens": "Token ids.",
    "chat_template_kwargs": "Variables for the model's chat template.",
    "add_generation_prompt": "False ends the prompt without the header of the assistant's turn.",
    "continue_final_message": "The reply is the rest of the last message, an assistant's.",
    "add_special_tokens": "Whether the tokenizer adds its own tokens, such as BOS.",
    "truncate_prompt_tokens": "Cuts the prompt to this many tokens. -1 keeps all that fit.",
    "truncation_side": "Which end of the prompt `truncate_prompt_tokens` cuts.",
    "truncation": "`auto` drops the oldest turns of a conversation that does not fit.",
    "context_management": "Clears old tool results and reasoning from a long conversation.",
    "cache_salt": "Only prompts with the same salt share the engine's prefix cache.",
    "image_history": "Shrinks, and then replaces, a long session's older images.",
    "allow_unread_pages": "Lets a text model answer without a file's scanned pages.",
    "mm_processor_kwargs": "Pixel and frame limits for each image or clip that has none.",
    "media_io_kwargs": "Frame limits for each clip, under `video`.",
    "query": "What the documents are ranked against.",
    "max_tokens_per_query": "Cuts the query to this many tokens.",
}
TOOLS_AND_REASONING = {
    "tools": "The tools that the model may call.",
    "tool_choice": "Whether the model may, must or must not call a tool, or which one it must.",
    "function_call": "The older form of `tool_choice`.",
    "parallel_tool_calls": "False allows at most one call in a reply.",
    "response_format": "Makes the reply JSON, or JSON that fits a schema.",
    "text": "Its `format` makes the reply JSON, or JSON that fits a schema.",
    "output_config": "The reply's JSON schema, and how hard the model reasons.",
    "structured_outputs": "vLLM's way to ask for a schema, a pattern, a choice or a grammar.",
    "guided_json": "A JSON schema that the reply must fit.",
    "guided_regex": "A regular expression that the reply must match.",
    "guided_choice": "The reply must be one of these strings.",
    "guided_grammar": "A grammar that the reply must follow.",
    "reasoning": "Turns reasoning on or off, and sets its effort.",
    "thinking": "Turns reasoning on or off, and sets its budget of tokens.",
    "reasoning_effort": "How hard the model reasons, if its template has such a setting.",
    "enable_thinking": "Turns reasoning on or off, if the model's template has such a switch.",
    "thinking_token_budget": "Closes the reasoning after this many tokens.",
    "include_reasoning": "False leaves the reasoning out of the reply. The model still reasons.",
}
REPLY = {
    "stream": "Sends the reply as server-sent events, as it is written.",
    "stream_options": "What a stream includes, such as its usage.",
    "logprobs": "Reports each written token's log probability.",
    "top_logprobs": "How many alternatives to report beside each written token.",
    "prompt_logprobs": "How many alternatives to report beside each token of the prompt.",
    "logprob_token_ids": "Tokens to report beside each written one, in place of the likeliest.",
    "skip_special_tokens": "False keeps every special token in the text.",
    "return_token_ids": "Adds the ids of the prompt's tokens and the reply's.",
    "return_tokens_as_token_ids": "Logprobs name each token as `token_id:N`.",
    "return_prompt_token_ids": "Adds the ids of the prompt's tokens to each choice.",
    "return_prompt_text": "Adds the rendered prompt to the reply.",
    "return_token_strs": "Adds each token's spelling.",
    "return_documents": "Adds each document's text to its result.",
    "encoding_format": "How each vector is written.",
    "request_id": "The reply's id, after its prefix.",
    "metadata": "Your own keys and values, which are stored and given back.",
    "safety_identifier": "Given back unchanged.",
    "prompt_cache_key": "Given back unchanged. The prefix cache needs no key.",
}
STORED = {
    **dict.fromkeys(("response_id", "file_id", "batch_id"), "The id that its creation gave."),
    "starting_after": "Resumes a background stream after the event with this sequence number.",
    **dict.fromkeys(("after", "after_id"), "Lists those that come after this id."),
    "before_id": "Lists those that come before this id.",
    "limit": "The most to list.",
    "order": "Whether the oldest or the newest come first.",
    "file": "The file's content.",
    "purpose": "What the file is for, such as `batch` or `user_data`.",
    "input_file_id": "An uploaded JSONL file with one request on each line.",
    "endpoint": "The path that every line of the file calls.",
    "completion_window": "How long the batch may take.",
    "output_expires_after": "How long the files of results are kept.",
    "requests": "Each has a `custom_id`, and a Messages request as its `params`.",
    "span": "The period that the figures cover.",
    "format": "How the report is written.",
}
FIELDS = SAMPLING | ENDING | PROMPT | TOOLS_AND_REASONING | REPLY | STORED


def find_group(path: str) -> str:
    """Finds the group with the longest prefix of the path."""
    prefixes = ((prefix, group) for group in GROUPS for prefix in GROUPS[group])
    return max(pair for pair in prefixes if path.startswith(pair[0]))[1]
