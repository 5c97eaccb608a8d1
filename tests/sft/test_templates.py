"""Every chat template that TRL ships, against what stock transformers renders for it."""

import datetime
import re

from engine.data.values import BadRow
from engine.sft import windows
from engine.sft.template import Template

import chats
import jinja2
import pytest
from chats import assistant, user

TOOL = {"name": "tide", "description": "Next high tide"}
TOOL["parameters"] = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Bergen"}}}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "14:05"}
CONVERSATIONS = {
    # The first answer is part of a header, and the second repeats its question.
    "plain": {"messages": [user("Name a letter."), assistant("s"), user("Say cheese"), assistant("Say cheese")]},
    "tool": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            user("When is it high?"),
            assistant("", tool_calls=[CALL]),
            RESULT,
            assistant("Five past two."),
            user("Thanks."),
            assistant("Welcome."),
        ],
    },
}
# The token at which each family's generation stops after an answer, and after a call where that is another.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "olmo3_instruct.*training": ["<|im_end|>"],
    "mistral|llava|olmo": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}


def stock(name, messages, tools=None, **options):
    apply = chats.tokenizer().stock.apply_chat_template
    options = {"tokenize": False} | options
    return apply(messages, tools=tools, chat_template=chats.TEMPLATES[name].read_text(), **options)


def texts_of(message):
    return ["tide", "Bergen"] if "tool_calls" in message else [message["content"]]


def renders_in_full(name, record):
    try:
        text = stock(name, **record)
    except (jinja2.TemplateError, TypeError):
        return False
    return all(part in text for message in record["messages"] for part in texts_of(message))


def assert_teaches_what_stock_renders(name, record):
    messages = record["messages"]
    ends = next(ends for family, ends in ENDS.items() if re.match(family, name))
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, (context, taught) in zip(turns, chats.lessons(chats.chat(name), record), strict=True):
        prompt = stock(name, messages[:at], record.get("tools"), add_generation_prompt=True)
        written = stock(name, messages[: at + 1], record.get("tools"))
        # The model has read the prompt, but for a space that joins the first token, or a thought that the turn lacks.
        assert prompt.startswith(context)
        assert re.fullmatch(r"\s*(<think>\s*)?", prompt[len(context) :])
        if "tool_calls" in messages[at]:
            assert "tide" in taught and "Bergen" in taught
            assert taught.endswith(tuple(ends))
        else:
            markup = r"<[^<>]*>|\s|final|to=user|(?<=<\|turn>)model"
            assert re.sub(markup, "", taught) == messages[at]["content"].replace(" ", "")
            assert taught.endswith(ends[0])
        assert sum(taught.count(end) for end in ends) == 1
        assert (taught.removesuffix(ends[0]).removesuffix(ends[-1]) if "glm" in name else taught) in written


def assert_is_refused_or_whole(name, record):
    try:
        context, taught = chats.lessons(chats.chat(name), record)[-1]
    except BadRow:
        return
    assert all(part in context + taught for message in record["messages"] for part in texts_of(message))


def long_conversation(exchanges, steps):
    """Exchanges of which every third has a call, and then one with many calls."""
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges + 1):
        messages.append(user(f" Question {number}\n"))
        for _ in range(steps if number == exchanges else int(number % 3 == 1)):
            messages += [assistant("", tool_calls=[CALL], reasoning_content=f"Look {len(messages)}."), RESULT]
        messages.append(assistant(f"Answer {number}", reasoning_content=f"Think {number}."))
    return {"messages": messages, "tools": CONVERSATIONS["tool"]["tools"], "first": 0}


def transcripts_or_refusal(name, row):
    try:
        return list(chats.chat(name).transcripts(row))
    except BadRow:
        return "refused"


QUICK = ("qwen3", "gptoss", "gemma4_v10", "deepseekv3", "llama3_1_v2", "olmo3_instruct", "glm4_7", "phi3", "phi4")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in chats.TEMPLATES]
)
def test_each_turn_is_taught_after_its_prompt_up_to_its_end(name, monkeypatch):
    for record in CONVERSATIONS.values():
        if renders_in_full(name, record):
            assert_teaches_what_stock_renders(name, record)
        else:
            assert_is_refused_or_whole(name, record)

    if "training" not in name:  # the windows of a long conversation change nothing
        row = long_conversation(7, 10)
        windowed = transcripts_or_refusal(name, row)
        monkeypatch.setattr(windows, "SPACING", 1000)
        assert transcripts_or_refusal(name, row) == windowed


@pytest.mark.slow
def test_most_conversations_are_held_to_their_tokens_and_not_let_off_as_refused():
    held = sum(renders_in_full(name, record) for name in chats.TEMPLATES for record in CONVERSATIONS.values())
    assert held > 0.75 * len(chats.TEMPLATES) * len(CONVERSATIONS)


def test_messages_are_put_in_the_form_that_a_template_takes():
    assert chats.taught(CONVERSATIONS["plain"], "smolvlm") == [" s<end_of_utterance>", " Say cheese<end_of_utterance>"]
    assert '{"port": "Bergen"}' in chats.taught(CONVERSATIONS["tool"], "deepseekv3")[0]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "phi4", "cohere", "mistral_medium_3_5", "qwen3_coder"])
def test_the_tokens_are_those_that_trl_marks_by_hand(name):
    decode = chats.tokenizer().stock.decode
    marked = stock(f"{name}_training", **CONVERSATIONS["plain"], tokenize=True, return_assistant_tokens_mask=True)
    theirs = decode([token for token, mask in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if mask])
    assert "".join(chats.taught(CONVERSATIONS["plain"], name)) == theirs.replace(">\n", ">")


def test_a_template_that_counts_its_turns_gets_no_windows(tmp_path):
    numbered = "{% for m in messages %}{{ loop.index }}:{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "numbered").write_text(numbered)
    record = {"messages": [user("a"), assistant("b")] * 30}
    assert chats.taught(record, tmp_path / "numbered") == [f"{2 * turn}:b<|im_end|>" for turn in range(1, 31)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("tool_loop", [False, True])
def test_ten_times_the_turns_render_about_ten_times_the_messages(name, tool_loop, monkeypatch):
    render = Template._render
    rendered = []

    def counting(self, dialect, variables, messages, **options):
        rendered[-1] += len(messages)
        return render(self, dialect, variables, messages, **options)

    monkeypatch.setattr(Template, "_render", counting)
    for turns in (40, 400):
        rendered.append(0)
        row = long_conversation(0, turns) if tool_loop else long_conversation(turns, 0)
        assert sum(len(transcript.spans) for transcript in chats.chat(name).transcripts(row)) > turns
    assert rendered[1] < 12 * rendered[0]


def test_the_template_is_told_the_day():
    record = {"messages": [user("Today?"), assistant("Yes")]}
    assert "Today Date: 31 Mar 2026" in chats.lessons(chats.chat("llama3_2", day="2026-03-31"), record)[0][0]
    assert str(datetime.date.today().year) in chats.lessons(chats.chat("llama3_2"), record)[0][0]


def test_the_history_is_the_prompts_where_the_template_rewrites_it_for_the_turn():
    record = {"messages": [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hi")]}
    text = "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
    text += "[{{ m.content }}]{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    chat = chats.chat()
    chat.templates = {"default": Template(text, chat.tokenizer, datetime.date.today())}
    assert chats.lessons(chat, record) == [("Be brief.[Hi]", "[Hi]</s>")]


def test_a_thought_that_the_template_cuts_out_is_refused_and_a_missing_one_is_pointed_out():
    chat = chats.chat("deepseek_r1_distill")
    with pytest.raises(BadRow, match="drops a part of message 2"):
        chats.lessons(chat, {"messages": [user("Twice 7?"), assistant("<think>\nSeven and seven.\n</think>\n\n14")]})
    (row,) = chat.convert({"messages": [user("Twice 7?"), assistant("14")]}).rows
    assert "prompt ends with '<think>\\n'" in chat.check(row)[0].problem
