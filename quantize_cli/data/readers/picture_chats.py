"""For a vision-language model: chats about pictures, or pictures alone, each with a question."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.chats import PICTURE_MARK, Chat, read_chats
from quantize_cli.data.openings import ABOUT_PICTURES
from quantize_cli.data.preprocess.chat_template import find_template
from quantize_cli.data.preprocess.configs import model_settings
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.readers import Reader, images
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.conform import show_inputs
from quantize_cli.drivers.loops.vision_language import VisionLanguage, placeholder_in
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.lazy import Lazy

_PIXELS, _MASK = "pixel_values", "pixel_attention_mask"
_ONE_TILE = "<image>", "<fake_token_around_image><global-img><image><fake_token_around_image>"
_FRAMES = {
    # By model type: what its template writes for a picture, and what its processor makes of that.
    **dict.fromkeys(("idefics3", "smolvlm"), _ONE_TILE),
    "gemma3": ("<start_of_image>", "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"),
}


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    chats = [(path, chat) for path in files for chat in read_chats(path, context)]
    if not chats:
        alone = [path for path in files if path.suffix.lower() in images.SUFFIXES]
        chats = [(path, _question(path, number)) for number, path in enumerate(alone)]
        context.notes.append(
            "Each picture was given with a question, such as 'Describe this image.'"
        )
    if not chats:
        raise InputError(f"{files[0]}: holds no chats. Give pictures, or chats that name pictures.")
    shown = [_pictures_of(path, chat) for path, chat in chats]
    places = {x: n for n, x in enumerate(dict.fromkeys(x for some in shown for x in some))}
    context.files.update(places)
    pixels, *masks = _picture_inputs(context, files[0])
    single = replace(pixels, shape=(1, *(pixels.shape or (None,) * 3)[-3:]))
    pictures, prompter = (
        images.read(list(places), replace(context, inputs=(single,))),
        _Prompter(context),
    )

    def sample(index: int) -> Sample:
        path, chat = chats[index]
        where = f"{path}, line {chat.line}" if chat.line else str(path)

        def feed() -> Feed:
            values = np.concatenate([pictures[places[x]].read()[_PIXELS] for x in shown[index]])
            values = values[None] if len(pixels.shape or ()) == 5 else values
            arrays = {x.name: np.ones_like(values[..., 0, :, :], x.dtype) for x in masks}
            return arrays | {_PIXELS: values, "input_ids": prompter.ids(chat, where)}

        return Sample(where, feed, file=path, origin=str(shown[index][0]))

    return Lazy(len(chats), sample)


def _question(picture: Path, number: int) -> Chat:
    asked = {"role": "user", "content": ABOUT_PICTURES[number % len(ABOUT_PICTURES)]}
    return Chat(0, [asked], [[picture.name]])


def _pictures_of(path: Path, chat: Chat) -> list[Path]:
    names = [name for turn in chat.pictures for name in turn]
    if not names or any(re.match(r"(https?|data):", name) for name in names):
        raise InputError(
            f'{path}, line {chat.line}: names no picture file. Add "image": "photo.jpg", with a '
            "path from this file's folder. Nothing is downloaded."
        )
    found = [path.parent / name.removeprefix("file://") for name in names]
    if missing := [x for x in found if chat.line and not x.is_file()]:
        raise InputError(
            f"{path}, line {chat.line}: there is no picture {missing[0]}. Mend the path."
        )
    return found


def _picture_inputs(context: Context, where: Path) -> list[TensorSpec]:
    """That of the pixels first."""
    specs = {x.name: x for x in context.inputs if x.name != "input_ids"}
    pixels = specs.get(_PIXELS)
    if not pixels or specs.keys() - {_PIXELS, _MASK} or len(pixels.shape or "NCHW") < 4:
        raise InputError(
            f"{where}: pictures cannot fill {show_inputs(list(specs.values()))}. Give "
            "--data FILE.py:function, which yields those and input_ids from the model's processor."
        )
    return [specs.pop(_PIXELS), *specs.values()]


class _Prompter:
    """Gives each picture one placeholder, which the loop repeats for each of its features."""

    def __init__(self, context: Context) -> None:
        path, self._template = context.tokenizer_file(), find_template(context)
        if path is None:
            raise InputError(
                f"{context.model_path}: a question needs the model's tokenizer. "
                "Put its tokenizer.json into the folder, or give --tokenizer FILE."
            )
        self._tokenizer, config = Tokenizer(path), model_settings(context)
        self._placeholder = placeholder_in(config)
        self._frame = _FRAMES.get(str(config.get("model_type") or config.get("type")), ("", ""))

    def ids(self, chat: Chat, where: str) -> Array:
        """A last answer is left out, since the model is judged on its own."""
        turns = list(zip(chat.messages, chat.pictures, strict=True))
        turns = turns[:-1] if len(turns) > 1 and turns[-1][0]["role"] == "assistant" else turns
        count = sum(map(len, chat.pictures))
        texts = [x["content"].replace(PICTURE_MARK, "").strip() for x, _ in turns]
        if self._template is None:
            words = self._tokenizer.opening + self._tokenizer.bare_ids("\n".join(texts) + "\n")
            return np.array([[*[self._placeholder] * count, *words]])
        messages = [
            x | {"content": [*[{"type": "image"}] * len(some), {"type": "text", "text": text}]}
            for (x, some), text in zip(turns, texts, strict=True)
        ]
        ids = self._tokenizer.bare_ids(self._template.render(messages, where).replace(*self._frame))
        if ids.count(self._placeholder or 0) != count:
            raise InputError(
                f"{where}: the template in {self._template.path} does not mark each picture with "
                f"token {self._placeholder}. Give --data FILE.py:function, which yields the "
                "processor's inputs."
            )
        return np.array([ids])


READER = Reader(
    "image", (*images.SUFFIXES, ".jsonl"), read, only_for=lambda x: x.loop is VisionLanguage.loop
)
