from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.rewards.builtin import SCORERS, boxed, by_source, default, exact, gsm8k, math_dapo, numeric
from tailrace.rewards.function import to_score

OF_ANSWERS = [name for name in SCORERS if name != "code"]  # which has test_code.py
FORMS = {
    "gsm8k": "So 3 + 4 is 7.\n#### {}",
    "math_dapo": "So 3 + 4 is 7.\nAnswer: {}",
    "boxed": "So 3 + 4 is 7, and $\\boxed{{{}}}$.",
    "default": "So 3 + 4 is 7, which gives {}",
}


def matches(scorer, answer, truth):
    return to_score(SCORERS[scorer](answer, truth)).extras["acc"] == 1


@pytest.mark.parametrize("scorer", FORMS)
@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("18.", "18"),
        ("18.0", 18),
        ("18", 18.0),
        ("1,200", "1200"),
        ("1200", "1,200"),
        ("1{,}200", "1200"),
        ("**73**", "73"),
        (r"\textbf{73}", "73"),
        (r"\$5.50", 5.5),
        ("-$5", -5),
        ("\N{MINUS SIGN}5", "-5"),
        ("18 dollars", "18"),
        ("25%", "25"),
        ("1/2", "0.5"),
        (r"\dfrac{1}{10}", 0.1),
        (".00001", 1e-5),
        (str(2**99), 2**99),
        ("18", "She makes 9 * 2 = <<9*2=18>>18 a day.\n#### 18"),
    ],
)
def test_the_same_number_matches(scorer, answer, truth):
    assert matches(scorer, FORMS[scorer].format(answer), truth)


@pytest.mark.parametrize("scorer", FORMS)
@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("1/2^99", "1/2^98"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (f"1/{2**99}", f"1/{2**98}"),
        (str(2**99 + 1), 2**99),
        ("12:00", "1:00"),
        ("12:30", "30"),
        ("12:30", "12"),
        ("2^{5}", "5"),
        ("1/2", "1"),
        ("1/2", "2"),
        ("1/0", "0"),
        ("1 1/2", "5.5"),
        ("0.3333333333333333", "1/3"),
        ("-18", "18"),
        ("180", "18"),
        ("1,2", "12"),
        ("", "0"),
    ],
)
def test_another_number_does_not(scorer, answer, truth):
    assert not matches(scorer, FORMS[scorer].format(answer), truth)


@pytest.mark.parametrize("scorer", FORMS)
def test_text_after_the_final_answer_does_not_hide_it(scorer):
    assert matches(scorer, FORMS[scorer].format(42) + "\n" + "more " * 100, "42")


@pytest.mark.parametrize("scorer", OF_ANSWERS)
def test_an_empty_answer_never_matches(scorer):
    assert not matches(scorer, "", "0")
    assert scorer == "numeric" or not matches(scorer, "", "")


@pytest.mark.parametrize("scorer", ["boxed", "math_dapo", "exact", "default"])
def test_a_long_box(scorer):
    content = "+".join([r"\frac{x}{\sqrt{2}}"] * 7) + "+" + "y" * 17
    assert len(content) == 150
    assert matches(scorer, rf"First \boxed{{1}}, no: \boxed{{{content}}}", content)


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        (r"\frac12", r"\frac{1}{2}", 1),
        (r"\frac 1 2", "0.5", 1),
        (r"-\tfrac{2}{4}", r"\frac{-1}{2}", 1),
        (r"2\sqrt2", r"2 \sqrt{2}", 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\frac{\pi}{2})", 1),
        (r"\left\{ 1, 2 \right.", r"\{1,2", 1),
        (r"90^\circ", "90", 1),
        (r"5\text{ cm}^2", "5", 1),
        (r"10,\!000", "10000", 1),
        ("x = 5", "5", 1),
        ("x^{2}", "x^2", 1),
        ("12:00", "12:00", 1),
        ("7", r"Adding up, we get $\boxed{7}$.", 1),
        ("x = 4, x = 5", "5", 0),
        ("y = 2x", "z = 2x", 0),
        (r"0.\overline{3}", "0.3", 0),
        (r"5\text{ million}", "5", 0),
        ("(1,200)", "(1200)", 0),
        ("2**3", "23", 0),
        ("2^{1}0", "2^{10}", 0),
        ("e^{2}x", "e^{2x}", 0),
    ],
)
def test_latex(answer, truth, score):
    assert boxed(rf"\boxed{{{answer}}}", truth) == score


def test_the_last_marked_answer_counts_and_a_mark_is_needed():
    assert [gsm8k(text, "18") for text in ("#### 3\n#### 18", "#### 18\n#### 3", "18")] == [1, 0, 0]
    assert [boxed(text, "5") for text in (r"$\boxed 5$", r"\fbox{5}", r"\boxed{5} \boxed{5", "5")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "answer",
    ["**Answer:** 73", "**Answer**: 73", "answer: it is $73$.", "Final Answer:\n\\[\n\\boxed{73}\n\\]", r"\boxed{73}"],
)
def test_math_dapo_right(answer):
    assert math_dapo(answer, "73") == {"score": 1.0, "acc": True, "pred": "73"}


def test_math_dapo_wrong():
    assert math_dapo("Answer: 73\nAnswer: 74", "73") == {"score": -1.0, "acc": False, "pred": "74"}
    assert math_dapo("Answer: $73$ or $74$", "73")["score"] == -1
    assert math_dapo("73", "73") == {"score": -1.0, "acc": False, "pred": ""}


def test_numeric_prefers_a_marked_number_to_the_last():
    answers = ["4 in 2 steps", "#### 4\nin 2 steps", r"\boxed{4} in 2 steps", "pages 3-4", "1,2,4"]
    assert [numeric(answer, 4) for answer in answers] == [0, 1, 1, 1, 1]


def test_exact():
    answers = [" new  york.\n", "Hmm.\nAnswer: **New York**", "#### New York", "not New York", "York"]
    assert [exact(answer, "New York") for answer in answers] == [1, 1, 1, 0, 0]
    assert [default(answer, "New York") for answer in answers] == [1, 1, 1, 0, 0]
    assert (exact("7", "007"), default("7", "007")) == (0, 1)


def test_a_truth_that_nothing_could_match_is_an_error():
    with pytest.raises(ValueError, match="'Paris'"):
        numeric("Paris", "Paris")
    with pytest.raises(TypeError, match="None"):
        default("None", None)


def test_the_source_chooses_the_scorer():
    sources = ["openai/gsm8k", "math_dapo", "aime2024", "HuggingFaceH4/MATH-500", "default"]
    assert [to_score(by_source(source, "#### 5", "5")).value for source in sources] == [1, -1, -1, 0, 1]
    assert [to_score(by_source(source, r"\boxed{5}", "5")).value for source in sources] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("piece", ["9", " ", "#", "{", "$", "1,000,", "1/", "1.", "answer ", "\\boxed{", "\\text{"])
def test_a_degenerate_answer_is_scored(piece):
    for scorer, form in FORMS.items():
        for repeats in (250, 100_000):  # quadratic work on the longer one would outlast the test's time limit
            assert not matches(scorer, form.format(piece * repeats + "x"), "123")


@settings(deadline=None, derandomize=True)
@given(st.fractions(), st.fractions())
def test_fractions_match_exactly_when_equal(a: Fraction, b: Fraction):
    answer = rf"\boxed{{\frac{{{a.numerator * 3}}}{{{a.denominator * 3}}}}}"
    assert (boxed(answer, str(a)), boxed(answer, str(b))) == (1, a == b)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*"019.,/-e^{}$= \n", "\\frac", "\\boxed{", "####", "Answer:"])).map("".join))
def test_no_answer_makes_a_scorer_raise(answer):
    for scorer in map(SCORERS.get, OF_ANSWERS):
        assert to_score(scorer(answer, "1")).value in (-1, 0, 1)


@pytest.mark.parametrize(
    "heading",
    ["{}. Sell", "**{}. Sell**", "{}) sell them", "{}: Sell", "{} Sell", "{}.1 Sell", "{}. 3 hens", "Step {}"],
)
def test_a_markdown_heading_is_not_an_answer(heading):
    steps = "".join(f"#### {heading.format(number)}\nShe goes on.\n" for number in (1, 2))
    assert [default(f"{steps}She earns 18 dollars", truth) for truth in (2, 18)] == [0, 1]
    assert (gsm8k(f"{steps}She earns 18 dollars", 2), gsm8k(f"#### 18\n{steps}", 18)) == (0, 1)


def test_a_heading_does_not_hide_a_stated_answer():
    assert exact("#### Geography\nIt is on the Seine.\nAnswer: Paris", "Paris") == 1
    assert gsm8k("So she earns #### 18. Well done", 18) == gsm8k("#### 18 Dollars", 18) == 1


@pytest.mark.parametrize("scorer", OF_ANSWERS)
def test_any_answer_of_a_list_is_right(scorer):
    response = "Answer: \\boxed{18}\n#### 18"
    truths = [["18"], [7, 18], ("eighteen", "18"), np.array([18]), np.int64(18), ["7", "8"]]
    assert [matches(scorer, response, truth) for truth in truths] == [True] * 5 + [False]
    for truth in ([], [None], [["18"]], {"target": "18"}):
        with pytest.raises(TypeError, match="a list of them"):
            SCORERS[scorer](response, truth)


def test_a_list_may_mix_words_and_numbers():
    assert [default(response, [18, "eighteen"]) for response in ("Eighteen.", "It is 18", "ten")] == [1, 1, 0]
