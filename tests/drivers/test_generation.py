import numpy as np
import pytest

from quantize_cli.drivers.greedy import greedy_from
from quantize_cli.drivers.languages import CODES
from quantize_cli.drivers.many_calls import _merged

WHISPER = {
    "decoder_start_token_id": 1,
    "forced_decoder_ids": [[1, None], [2, 5]],
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 3, "<|de|>": 4},
    "task_to_id": {"transcribe": 5, "translate": 6},
    "no_timestamps_token_id": 7,
    "suppress_tokens": [9],
    "begin_suppress_tokens": [8],
}


def test_whisper_picks_a_language_and_then_follows_its_prompt():
    greedy, logits = greedy_from(WHISPER), np.arange(10.0)
    assert greedy.prompt() == [1]
    assert [greedy.pick(logits, place) for place in range(1, 6)] == [4, 5, 7, 7, 8]
    assert logits[9] == 9


@pytest.mark.parametrize(
    ("config", "prompt"),
    [
        (
            WHISPER | {"language": "de", "task": "translate", "forced_decoder_ids": None},
            [1, 4, 6, 7],
        ),
        (WHISPER | {"language": "German", "task": "translate"}, [1, 4, 6, 7]),
        (WHISPER | {"language": "<|de|>", "forced_decoder_ids": [[1, 3], [2, 6]]}, [1, 4, 5, 7]),
        (WHISPER | {"task": "translate", "forced_decoder_ids": [[1, 3], [2, 5]]}, [1]),
        (WHISPER | {"is_multilingual": False, "forced_decoder_ids": [[1, 7]]}, [1, 7]),
        ({"decoder_start_token_id": 2, "forced_bos_token_id": 0}, [2, 0]),
        ({"decoder_start_token_id": 0, "bos_token_id": 5}, [0]),
    ],
)
def test_the_prompt_of_an_encoder_decoder(config, prompt):
    assert greedy_from(config).prompt() == prompt


def test_whispers_languages_are_those_of_transformers():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert CODES == TO_LANGUAGE_CODE
    with pytest.raises(ValueError, match="no language 'welsh'"):
        greedy_from(WHISPER | {"language": "Welsh"})


@pytest.mark.parametrize(
    ("shapes", "merged"),
    [
        ([(1, 9, 4), (1, 1, 4)], (1, 10, 4)),
        ([(1, 1, 4)] * 3, (3, 1, 4)),
        ([(2, 3, 8, 5), (1, 3, 8, 7)], (1, 3, 8, 17)),
        ([(1, 3, 2, 2), (1, 3, 4, 4)], (60,)),
        ([], (0,)),
    ],
)
def test_the_calls_of_a_sample_keep_their_channels(shapes, merged):
    assert _merged([np.ones(shape) for shape in shapes]).shape == merged
