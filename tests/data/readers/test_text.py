import json
import sys

import numpy as np
import pytest

from quantize_cli.errors import InputError
from tests.data.support import load, said, spec, write

WORDS = ["?", "[PAD]", "[CLS]", "[SEP]", "a", "b", "café", ",", '"']
NAMES = ("input_ids", "attention_mask", "token_type_ids")


def encoder(batch="batch", length="length"):
    return [spec(name, batch, length, dtype="int64") for name in NAMES]


@pytest.fixture
def read(tmp_path):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    plain = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder")) | {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    framed = plain | {
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "padding": {"strategy": {"Fixed": 20}, "pad_id": 1},
    }
    write(tmp_path / "plain.json", json.dumps(plain))
    write(tmp_path / "tokenizer.json", json.dumps(framed))

    def read(name, content, inputs=None, **options):
        path = write(tmp_path / name, content)
        return load(path, inputs or encoder(), model=tmp_path / "model.onnx", **options)

    return read


def ids(samples):
    return [feed["input_ids"][0].tolist() for feed in samples.calibration]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a , b\ncafé\n"),
        ("a.txt", "\ufeffa , b\r\n\r\n  \r\ncafé"),
        ("a.txt", "a , b\rcafé".encode("utf-16")),
        ("a.txt", "a , b\ncafé".encode("utf-16-be")),
        ("a.txt", "a , b\ncafé".encode("cp1252")),
        ("a.csv", 'id,text\n1,"a ,\nb"\n2,café\n'),
        ("a.csv", "text\na , b\ncafé\n"),
        ("a.csv", "My export;\n;\nText;Label\na , b;1\n;\ncafé;0\n"),
        ("a.csv", "sep=|\nwords|stars\na , b|1\ncafé|0\n"),
        ("a.tsv", "a , b\t1\ncafé\t0\n"),
        ("a.tsv", "sentence\tlabel\na , b\t1\ncafé\t0\nTotal\t1\n"),
        ("a.jsonl", '{"id": 1, "text": "a , b"}\n\n"caf\\u00e9"\n'),
    ],
)
def test_every_way_of_saving_gives_the_same_unpadded_tokens(read, name, content):
    assert ids(read(name, content)) == [[2, 4, 7, 5, 3], [2, 6, 3]]


def test_a_stray_quote_in_a_tsv_does_not_swallow_the_next_rows(read):
    samples = read("a.tsv", 'text\tlabel\n" a\t1\nb "\t0\n')
    assert ids(samples) == [[2, 8, 4, 3], [2, 5, 8, 3]]


def test_pairs_get_token_types(read):
    feed = read("a.csv", "q,r,s\na,b b,a\n", text_column="q,r").calibration[0]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


PAIR = [2, 4, 3, 5, 5, 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "qid,query,document,label\nq1,a,b b,1\n"),
        ("a.csv", "Passage;Question\nb b;a\n"),
        ("a.tsv", "sentence_A\tsentence_B\na\tb b\n"),
        ("a.txt", "query\tdoc\na\tb b\n"),
        ("a.jsonl", '{"query": "a", "text": "b b"}'),
        ("a.jsonl", '{"query": "a", "documents": ["b b", "b b"]}'),
        ("a.jsonl", '{"query": "a", "passages": [{"text": "b b"}]}'),
    ],
)
def test_a_query_and_its_document_are_read_as_a_pair(read, name, content):
    assert {tuple(row) for row in ids(read(name, content))} == {tuple(PAIR)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "query,snippet\na,b\n"),
        ("a.csv", "claim,text\na a,b b\n"),
        ("a.jsonl", '{"prompt": "a", "completion": "b b"}'),
        ("a.jsonl", '{"query": "a", "better": ["b b"], "worse": ["a a"]}'),
    ],
)
def test_a_second_text_is_never_left_out_unasked(read, name, content):
    with pytest.raises(InputError, match="--text-column NAME, or FIRST,SECOND"):
        read(name, content)


def test_a_header_of_unusual_names_is_offered_by_name(read):
    with pytest.raises(InputError, match="from: anchor, positive"):
        read("a.csv", "anchor,positive\na a,b b\n")


def test_columns_about_a_text_are_no_second_text(read):
    table = "id,text,label_text,date,topic\nd1,a,very good,3 May,sport\n"
    assert ids(read("a.csv", table)) == [[2, 4, 3]]


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["BertForQuestionAnswering"]},
        {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "ENTAILMENT"}},
        {"architectures": ["BertForSequenceClassification"], "sentence_transformers": {}},
    ],
)
def test_a_model_that_reads_pairs_gets_single_texts_only_when_told(read, tmp_path, config):
    write(tmp_path / "config.json", json.dumps(config))
    with pytest.raises(InputError, match=r"reads pairs.*--text-column 1"):
        read("a.txt", "a")
    assert ids(read("a.txt", "a", text_column="1")) == [[2, 4, 3]]


@pytest.mark.parametrize("inputs", [1, 2])
def test_siglip_is_padded_to_its_last_position_with_its_own_token(read, tmp_path, inputs):
    config = {"model_type": "siglip", "text_config": {"max_position_embeddings": 5}}
    write(tmp_path / "config.json", json.dumps(config))
    write(tmp_path / "tokenizer_config.json", '{"pad_token": {"content": "[SEP]"}}')
    samples = read("a.txt", "a", encoder()[:inputs])
    assert ids(samples) == [[2, 4, 3, 3, 3]]
    assert all(values.all() for values in samples.calibration[0].values())


def test_a_model_with_no_mask_is_padded_as_its_files_or_the_flags_say(read, tmp_path):
    unmasked, plain = encoder()[:1], {"tokenizer": tmp_path / "plain.json"}
    assert ids(read("a.txt", "a", unmasked)) == [[2, 4, 3, *[1] * 17]]
    write(tmp_path / "config.json", '{"architectures": ["FNetModel"], "pad_token_id": 7}')
    with pytest.raises(InputError, match="--pad-to LENGTH, or --pad-to none"):
        read("a.txt", "a", unmasked, **plain)
    assert ids(read("a.txt", "a", unmasked, pad_to=0, **plain)) == [[4]]
    assert ids(read("a.txt", "a", unmasked, pad_to=3, **plain)) == [[4, 7, 7]]
    assert ids(read("a.txt", "a", unmasked, pad_to=3, pad_token="b", **plain)) == [[4, 5, 5]]
    write(tmp_path / "tokenizer_config.json", '{"padding_side": "left"}')
    assert ids(read("a.txt", "a", unmasked, pad_to=3, **plain)) == [[7, 7, 4]]


def test_a_pad_token_that_the_model_reads_is_not_guessed(read, tmp_path):
    nameless = (tmp_path / "plain.json").read_text().replace("[PAD]", "other")
    tokenizer = write(tmp_path / "plain.json", nameless)
    write(tmp_path / "config.json", '{"architectures": ["FNetModel"]}')
    with pytest.raises(InputError, match="--pad-token TOKEN"):
        read("a.txt", "a", encoder(1, 4)[:1], tokenizer=tokenizer)
    assert ids(read("a.txt", "a", encoder(1, 4), tokenizer=tokenizer)) == [[4, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content", "default", "starts"),
    [
        ("a.txt", "a\nb", None, [6, 7]),
        ("a.txt", "a\nb", "query", [6, 6]),
        ("a.csv", "query\na\nb", None, [6, 6]),
        ("a.csv", "document\na\nb", "query", [7, 7]),
    ],
)
def test_an_embedders_texts_begin_with_its_prompts(read, tmp_path, name, content, default, starts):
    settings = {"prompts": {"query": "café ", "passage": ", "}, "default_prompt_name": default}
    write(tmp_path / "config_sentence_transformers.json", json.dumps(settings))
    assert ids(read(name, content)) == [[2, starts[0], 4, 3], [2, starts[1], 5, 3]]


@pytest.mark.parametrize("length", [5, 600])
def test_an_embedder_that_is_a_decoder_gets_each_text_cut_to_its_own_length(read, tmp_path, length):
    write(tmp_path / "config.json", '{"architectures": ["Qwen3ForCausalLM"]}')
    write(tmp_path / "sentence_bert_config.json", json.dumps({"max_seq_length": length}))
    found = ids(read("a.txt", "a\n" + "b " * 4000, tokenizer=tmp_path / "plain.json"))
    assert found == [[4], [5] * length]


def test_texts_that_are_named_by_input_fill_their_mask_too(read, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1, 3), "f"))
    data = [f"input_ids={write(tmp_path / 'a.txt', 'a b')}", f"x={tmp_path / 'x.npy'}"]
    (feed,) = load(data, [*encoder(), spec("x", 1, 3)], model=tmp_path / "model.onnx").check
    assert feed["attention_mask"].tolist() == [[1] * 4]


def test_a_fixed_length_pads_and_cuts(read):
    samples = read("a.txt", "a\nb b b b b", encoder(1, 4))
    assert ids(samples) == [[2, 4, 3, 1], [2, 5, 5, 3]]
    assert samples.calibration[0]["attention_mask"].tolist() == [[1, 1, 1, 0]]


def test_max_length_cuts_without_padding(read):
    assert ids(read("a.txt", "a\nb b b b b", max_length=4)) == [[2, 4, 3], [2, 5, 5, 3]]


def test_a_fixed_batch_gets_rows_of_one_length(read):
    feed = read("a.txt", "a\nb b", encoder(2), max_length=4).calibration[0]
    assert feed["input_ids"].tolist() == [[2, 4, 3, 1], [2, 5, 5, 3]]


def test_a_decoder_gets_running_text_positions_and_an_empty_cache(read, tmp_path):
    inputs = [
        *encoder()[:2],
        spec("position_ids", "batch", "length", dtype="int64"),
        spec("past_key_values.0.key", "batch", 2, "past", 8),
    ]
    options = {"tokenizer": tmp_path / "plain.json", "max_length": 4}
    samples = read("a.txt", "a b a b a\nb b b", inputs, **options)
    assert ids(samples) == [[4, 5, 4, 5], [4, 5, 5, 5]]
    assert samples.calibration[1]["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert samples.calibration[1]["past_key_values.0.key"].shape == (1, 2, 0, 8)


def test_rows_without_text_are_reported(read):
    assert "1 row(s) with no text" in said(read("a.csv", "text,label\na,1\n,0\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "no samples"),
        ("a.txt", b"PK\x03\x04 spreadsheet", "binary data"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "line 2: is not valid CSV"),
        ("a.csv", "text,label\na,1\nb,b,0\na,1\n", "line 3: has 3 cell"),
        ("a.csv", "left,right,n\na,b,1\n", "--text-column"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: is not a JSON record"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}', "line 2: has no text"),
        pytest.param("a.jsonl", '{"a":' * 5000, "levels deep", id="nested"),
    ],
)
def test_unreadable_text_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_an_oversized_file_is_refused_unread(read, tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(129 << 20)
    with pytest.raises(InputError, match="limit of 128 MiB"):
        load(tmp_path / "big.txt", encoder(), model=tmp_path / "model.onnx")


def test_an_input_that_text_cannot_fill_is_named(read):
    with pytest.raises(InputError, match="cannot fill bbox"):
        read("a.txt", "a", [*encoder(), spec("bbox", 1, "length", 4, dtype="int64")])


def test_a_missing_tokenizer_or_package_says_how_to_get_it(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="--tokenizer FILE"):
        load(write(tmp_path / "a.txt", "a"), encoder())
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r'pip install "\.\[text\]"'):
        read("a.txt", "a")
