from tests.support.field_lists import ignored_in_silence


def test_no_field_of_sglangs_is_ignored_in_silence():
    assert ignored_in_silence("sglang") == set()
