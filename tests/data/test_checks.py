from p2p.data.checks import check
from p2p.data.spec import Data

HI = [{"role": "user", "content": "hi"}]


def test_each_bad_row_is_named_by_its_line(write, smol):
    lines = [
        {"id": 1, "messages": HI},
        {"id": 2, "messages": [{"role": "user", "content": "word " * 100}]},
        '{"id": 3, "messages": [',
        {"id": 4, "messages": None},
        {"id": 1, "messages": HI},
        {"id": 6, "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ]
    found = check(Data(str(write(lines)), "m"), 64, str(smol))
    assert (found.rows, found.problem_count) == (6, 4)
    causes = ["the model takes 64", "broken JSON", "is null", "already that of in.jsonl line 1"]
    for number, (problem, cause) in enumerate(zip(found.problems, causes, strict=True), 2):
        assert problem.startswith(f"in.jsonl line {number}: ")
        assert cause in problem
    assert [row.id for row in found.samples] == [1, 6]
    assert "not counted: 1." in found.notes[-1]


def test_a_length_counts_the_template_and_the_answer(write, smol):
    prefill = [*HI, {"role": "assistant", "content": "Well"}]
    lines = [
        {"messages": HI, "max_tokens": 1},
        {"messages": HI, "max_completion_tokens": 2},
        {"messages": prefill, "continue_final_message": True},
        {"prompt": [5] * 31, "max_tokens": 1},
        {"prompt": " hi" * 32},
    ]
    found = check(Data(str(write(lines)), "m"), 32, str(smol))
    assert [problem.split(", but")[0] for problem in found.problems] == [
        "in.jsonl line 2: the prompt has 31 tokens and asks for 2 more",
        "in.jsonl line 3: the prompt has 32 tokens",
        "in.jsonl line 5: the prompt has 32 tokens",
    ]


def test_problems_are_all_counted_but_not_all_listed(write):
    found = check(Data(str(write([{"prompt": None}] * 500)), "m"), None, None)
    assert (found.problem_count, len(found.problems)) == (500, 20)


def test_what_is_seldom_meant_gets_a_note(write, tmp_path):
    answered = {"messages": [*HI, {"role": "assistant", "content": "a"}]}
    lines = [answered, answered, {"prompt": "a", "topic": 5}, {"messages": HI, "seed": 1}]
    lines.append({"messages": [{"role": "human", "content": "a"}]})
    found = check(Data(str(write(lines)), "m"), 64, str(tmp_path))
    assert not found.problems
    for note in (
        "id is its position",
        'sent as request values: "seed"',
        "line 1 and 1 more: the last message is the assistant's",
        "line 3: no max_tokens",
        "line 5: a role is none of",
        "lengths were not checked: the tokenizer",
    ):
        assert note in "\n".join(found.notes)
