from tests.suites.fields import FieldsContract


class TestFields(FieldsContract):
    def test_chosen_tokens_are_scored_in_place_of_the_likeliest(self, endpoint):
        """The CPU build runs the V1 model runner, which would spoil other requests' logprobs."""
        body = {"model": "text", "prompt": "a", "logprobs": 1, "logprob_token_ids": [1]}
        answer = endpoint.send("/v1/completions", body)
        assert (answer.status, answer.error["param"]) == (400, "logprob_token_ids")
