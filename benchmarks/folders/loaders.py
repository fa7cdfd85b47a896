"""Opens a folder in the library that it was exported for, and prints what it generates.

    python benchmarks/folders/loaders.py causal|t5|whisper|genai FOLDER TEXT_OR_SOUND_FILE

Optimum and onnxruntime-genai each want an environment of their own, so this imports no other
part of the project. `loaders.mjs` does the same for transformers.js.
"""

import os
import sys

MOST_TOKENS = 40


def causal(folder: str, text: str) -> str:
    from optimum.onnxruntime import ORTModelForCausalLM

    return _from_text(ORTModelForCausalLM, folder, text)


def t5(folder: str, text: str) -> str:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    return _from_text(ORTModelForSeq2SeqLM, folder, text)


def _from_text(kind: type, folder: str, text: str) -> str:
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder)
    ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=MOST_TOKENS)
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))


def whisper(folder: str, clip: str) -> str:
    import soundfile
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor, (sound, rate) = AutoProcessor.from_pretrained(folder), soundfile.read(clip)
    heard = processor(sound, sampling_rate=rate, return_tensors="pt")
    ids = ORTModelForSpeechSeq2Seq.from_pretrained(folder).generate(**heard, language="en")
    return str(processor.decode(ids[0], skip_special_tokens=True))


def genai(folder: str, text: str) -> str:
    import onnxruntime_genai

    model = onnxruntime_genai.Model(folder)
    tokenizer, settings = (
        onnxruntime_genai.Tokenizer(model),
        onnxruntime_genai.GeneratorParams(model),
    )
    prompt = tokenizer.encode(text)
    settings.set_search_options(max_length=len(prompt) + MOST_TOKENS, do_sample=False)
    generator = onnxruntime_genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return str(tokenizer.decode(generator.get_sequence(0)))


if __name__ == "__main__":
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    loaders = {loader.__name__: loader for loader in (causal, t5, whisper, genai)}
    sys.stdout.write(loaders[sys.argv[1]](*sys.argv[2:]) + "\n")
