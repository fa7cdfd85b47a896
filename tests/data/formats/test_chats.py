import json

import pytest

from quantize_cli import InputError
from tests.data.support import load, spec
from tests.models import folders

IDS = [spec("input_ids", "batch", "tokens", dtype="int64")]
ASKED = {"messages": [{"role": "user", "content": "w20 w21"}]}


def tokens(folder, *records, template=folders.TEMPLATE, place="chat_template.jinja"):
    folders.with_configs(folder)
    if template:
        in_json = json.dumps({"chat_template": template, "bos_token": {"content": "w1"}})
        (folder / place).write_text(template if place.endswith("jinja") else in_json)
    (folder / "chats.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    samples = load(folder / "chats.jsonl", IDS, model=folder / "model.onnx")
    return [feed["input_ids"][0].tolist() for feed in samples.check]


@pytest.mark.parametrize(
    "record",
    [
        ASKED,
        ASKED["messages"],
        {"conversations": [{"from": "human", "value": "w20 w21"}]},
        {"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "w20 w21"}]}]},
    ],
)
def test_a_question_ends_with_the_start_of_the_answer(record, tmp_path):
    assert tokens(tmp_path, record) == [[7, 20, 21, 8]]


def test_a_template_in_the_tokenizers_config_gets_its_special_tokens(tmp_path):
    answered = {"messages": [*ASKED["messages"], {"role": "assistant", "content": "w30"}]}
    template = "{{ bos_token }} {% generation %}" + folders.TEMPLATE + "{% endgeneration %}"
    found = tokens(tmp_path, answered, template=template, place="tokenizer_config.json")
    assert found == [[1, 7, 20, 21, 8, 30]]


def test_without_a_template_the_turns_are_joined(tmp_path):
    assert tokens(tmp_path, ASKED, template=None) == [[20, 21]]


@pytest.mark.parametrize(
    ("template", "second", "message"),
    [
        (folders.TEMPLATE, {"text": "w5"}, "line 3: is not a chat"),
        ("{{ raise_exception('roles must alternate') }}", ASKED, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", ASKED, "unsafe"),
        ("{% if %}", ASKED, "cannot be read as a chat template"),
    ],
)
def test_bad_chats_and_templates(template, second, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tokens(tmp_path, ASKED, second, template=template)
