import itertools

import pytest
from folders import CHAT_TEMPLATE, byte_level_folder, companions, write_json

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.prepare.chat import MAX_TURNS
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer
from onnx_autodiff.runtime.prepare.tokens import BadExample

PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}" + PROMPT
# Only the last turn keeps its reasoning, and gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}:"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|end|>;{% endfor %}"
)
# The system turn moves into the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}]"
    "{% else %} {{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
)


def turns(*contents, first="user"):
    roles = itertools.cycle([first, "assistant" if first == "user" else "user"])
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def marked(folder, conversation, template=None):
    """Returns the conversation's text, with braces around each run of counted tokens."""
    if template:
        byte_level_folder(folder, template=template)
    tokenizer = Tokenizer(companions(folder))
    (example,) = tokenizer.chats([conversation])
    runs = itertools.groupby(zip(example.counted, example.ids, strict=True), key=lambda pair: pair[0])
    texts = ((counts, tokenizer.decode([token for _, token in run])) for counts, run in runs)
    return "".join(f"{{{text}}}" if counts else text for counts, text in texts).replace("<|start|>", "|")


@pytest.mark.parametrize(
    ("template", "conversation", "expected"),
    [
        pytest.param(
            CHAT_TEMPLATE,
            turns("yes", "yes", "é😀", ""),
            "|user\nyes<|end|>\n|assistant\n{yes<|end|>\n}|user\né😀<|end|>\n|assistant\n{<|end|>\n}",
            id="each turn to its end",
        ),
        pytest.param(
            "{% if messages[0].role != 'system' %}<|start|>system:Be kind<|end|>{% endif %}" + PLAIN,
            turns("Hi", "Q", "A", "Thanks", first="assistant"),
            "|system:Be kind<|end|>|assistant:{Hi<|end|>}|user:Q<|end|>"
            "|assistant:{A<|end|>}|user:Thanks<|end|>",
            id="a default system turn and a greeting",
        ),
        pytest.param(
            PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"),
            turns(" Q ", " A\n"),
            "|user:Q<|end|>|assistant:{A<|end|>}",
            id="trimmed content in a generation tag",
        ),
        pytest.param(
            THINKING + PROMPT,
            [*turns("Q", "<think>x</think>A", "R"), {"role": "assistant", "content": "B", "reasoning": "y"}],
            "|user:Q<|end|>;|assistant:{A<|end|>;}|user:R<|end|>;|assistant:{<think>y</think>B<|end|>;}",
            id="earlier turns lose their reasoning",
        ),
        pytest.param(
            THINKING + PROMPT.replace(":", ":<think>"),
            turns("Q", "A", "R", "B"),
            "|user:Q<|end|>;|assistant:{A<|end|>;}|user:R<|end|>;|assistant:<think>{</think>B<|end|>;}",
            id="the prompt opens the reasoning",
        ),
        pytest.param(
            PLAIN.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
            turns("Q", "A", "R", "B"),
            "|user:Q<|end|>|assistant:{A<|end|>}|user:R<|end|>|assistant:{B<|end|><|end|>}",
            id="one more end token after the last turn",
        ),
        pytest.param(
            MOVING,
            [{"role": "system", "content": "Be kind"}, *turns("Q", "A ", "R", "B")],
            "[Q]{ A<|end|>}[Be kindR]{ B<|end|>}",
            id="the system turn moves",
        ),
        pytest.param(
            PLAIN.replace(
                "<|end|>", "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}<|end|>"
            ),
            [
                {"role": "user", "content": "Q", "tool_calls": None},
                {"role": "assistant", "content": "", "tool_calls": ["<é>"]},
            ],
            '|user:Q<|end|>|assistant:{["<é>"]<|end|>}',
            id="null keys and unescaped JSON",
        ),
        pytest.param(
            "  {% for m in messages %}\n  {% if m.role == 'tool' %}\n{% break %}{% endif %}\n"
            "{{ strftime_now('%%') }}{{ m.content }}{% endfor %}",
            turns("Q", "A"),
            "%Q{%A}",
            id="blocks are trimmed",
        ),
    ],
)
def test_the_assistants_turns_count(tmp_path, template, conversation, expected):
    assert marked(tmp_path, conversation, template) == expected


@pytest.mark.parametrize(
    "template",
    [
        PLAIN.replace("assistant:", "assistant:<think>"),
        PLAIN.replace("<|end|>", "{{ '<|end|>' if loop.last else '.' }}"),
        "{{ messages[0].content }}",
        "{% if add_generation_prompt %}Be kind{% endif %}" + PLAIN,
    ],
    ids=[
        "a prompt that no turn follows",
        "another ending for earlier turns",
        "no assistant turn",
        "a longer prompt",
    ],
)
def test_turns_that_cannot_be_told_apart_are_refused(tmp_path, template):
    with pytest.raises(BadExample, match=r"turn 2.*cannot be told apart"):
        marked(tmp_path, turns("Q", "A", "R", "B"), template)


@pytest.mark.parametrize(
    ("conversation", "reason"),
    [
        ("Hello", "list of turns"),
        ([], "list of turns"),
        ([{"from": "human", "value": "Q"}], "turn 1 has no role"),
        (turns("Q", None), "turn 2 has no text"),
        (turns("Q"), "no 'assistant' turn"),
        ([*turns("Q"), {"role": "assistant", "content": "A", "weight": 0}], "nothing to learn"),
        ([*turns("Q"), {"role": "assistant", "content": "A", "weight": 0.5}], "turn 2 has the weight 0.5"),
        ([*turns("Q", "A", "R"), {"role": "Assistant", "content": "B"}], "turn 4 has the role 'Assistant'"),
        (turns("Q", [{"type": "text", "text": "A"}]), "list of parts"),
        (turns("Q", "\ud83d"), "half a character"),
        (turns(*"x" * (MAX_TURNS + 1)), "limit is 1,000"),
    ],
)
def test_a_bad_conversation_is_named_by_its_index(tmp_path, conversation, reason):
    tokenizer = Tokenizer(companions(byte_level_folder(tmp_path, template=PLAIN)))
    with pytest.raises(BadExample, match=reason) as caught:
        tokenizer.chats([turns("Q", "A"), conversation])
    assert caught.value.index == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for %}", "cannot be read"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_are_passed_on(tmp_path, template, message):
    with pytest.raises(AutodiffError, match=message):
        marked(tmp_path, turns("Q", "A"), template)


@pytest.mark.parametrize(
    ("file", "value"),
    [
        ("tokenizer_config.json", PLAIN),
        ("tokenizer_config.json", [{"name": "rag", "template": "?"}, {"name": "default", "template": PLAIN}]),
        ("chat_template.json", PLAIN),
    ],
)
def test_where_the_template_is_found(tmp_path, file, value):
    with pytest.raises(AutodiffError, match=r"chat template.*--processor"):
        marked(byte_level_folder(tmp_path, template=None), turns("Q", "A"))
    write_json(tmp_path / file, chat_template=value)
    assert marked(tmp_path, turns("Q", "A")) == "|user:Q<|end|>|assistant:{A<|end|>}"
    assert marked(tmp_path, turns("Q", "A"), PLAIN.replace(":", "=")) == "|user=Q<|end|>|assistant={A<|end|>}"


def test_a_turn_of_weight_zero_is_context_only(tmp_path):
    conversation = turns("Q", "A", "R", "B")
    conversation[1]["weight"], conversation[3]["weight"] = 0, 1
    text = marked(tmp_path, conversation, PLAIN)
    assert text == "|user:Q<|end|>|assistant:A<|end|>|user:R<|end|>|assistant:{B<|end|>}"
