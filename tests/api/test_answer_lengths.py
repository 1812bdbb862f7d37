"""The room that is kept for an answer follows what answers have really needed."""

from blockswarm_server.gateway.api.answer_lengths import FIRST_GUESS, REMEMBERED, AnswerLengths


def after(length, reason):
    lengths = AnswerLengths()
    for _ in range(REMEMBERED):
        lengths.observe(length, reason)
    return lengths


def test_a_large_limit_reserves_only_what_answers_use():
    assert AnswerLengths().expect(32000, ignores_eos=False) == FIRST_GUESS
    assert [after(60, "stop").expect(limit, ignores_eos=False) for limit in (32000, 20)] == [60, 20]
    assert after(60, "stop").expect(32000, ignores_eos=True) == 32000


def test_answers_that_were_cut_off_only_raise_the_expectation():
    assert after(16, "length").expect(400, ignores_eos=False) == 400
    assert after(3000, "length").expect(4000, ignores_eos=False) == 4000
