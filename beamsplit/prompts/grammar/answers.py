"""A client's own grammar for the whole answer, in GBNF or Lark, as an expression in ours."""

from llguidance.gbnf_to_lark import any_to_lark

from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar.custom.definitions import MAX_CHARACTERS, read_definitions
from beamsplit.prompts.grammar.schemas import shorten
from beamsplit.prompts.tokens import check_unicode

NO_OPTIONS = "%llguidance {}"


def write_answer_grammar(source: str, param: str) -> str:
    check_unicode(source, param)
    if len(source) > MAX_CHARACTERS:
        message = f"{param} has {len(source):,} characters; the limit is {MAX_CHARACTERS:,}"
        raise InvalidRequest(message, param)
    try:
        lark = any_to_lark(source).lstrip().removeprefix(NO_OPTIONS)
        # It has a custom tool's limits, which also keep it from naming a control token.
        read_definitions(lark)
    except Exception as error:  # llguidance's GBNF parser raises plain exceptions
        raise InvalidRequest(f"{param} cannot be enforced: {shorten(str(error))}", param) from None
    return f"%lark {{\n{lark}\n}}"
