"""An engine that plays an agent's part, and moves on only once its prompt shows the last result."""

from llguidance import LLMatcher

from tests.scripted import ScriptedEngine, scripted_model

ENGINE = "tests.slow.agent_clients.engine:AgentEngine"
LOST = "I have lost the thread."


def agent_model(name, steps, **settings):
    """Each step is the texts that it adds to what the prompt must hold, and the replies to try."""
    steps = [{"needs": list(needs), "replies": list(replies)} for needs, *replies in steps]
    engine_args = {"steps": steps, "max_model_len": 32768}
    return scripted_model(name, engine=ENGINE, engine_args=engine_args, **settings)


class AgentEngine(ScriptedEngine):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.vocabulary = checkpoint.vocabulary

    async def generate(self, generation):
        prompt, replies = self.tokenizer.decode(list(generation.token_ids)), [LOST]
        for step in self.args["steps"]:
            if not all(text in prompt for text in step["needs"]):
                break
            replies = step["replies"]
        text = self.detokenizer.start(generation)
        for token_id in self.first_allowed(replies, generation.grammar):
            yield text.feed([token_id])

    def first_allowed(self, replies, grammar):
        """As a real engine does, it writes only what the request's grammar allows."""
        for reply in replies:
            ids = [*self.tokenizer.encode(reply), self.tokenizer.eos_token_id]
            if grammar is None:
                return ids
            matcher = LLMatcher(self.vocabulary, grammar.llguidance, log_level=0)
            if matcher.try_consume_tokens(ids[:-1]) == len(ids) - 1 and matcher.is_accepting():
                return ids
        raise AssertionError("the grammar allows none of the scripted replies")
