"""A backend that takes and gives only token ids, with real tokenizers of both common kinds."""

import json
import sys

import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.backend import BOS, EOS
from support.proxy import Result, eventually


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(
        models.BPE({one: number for number, one in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


class IdsOnly:
    """Makes a scripted vLLM behave as it does with --skip-tokenizer-init."""

    def __init__(self, backend, tokenizer, folder):
        self.tokenizer, self.prompts = tokenizer, []
        self.reply, self.per_frame, self.takes_text = "okay", 1, False
        tokenizer.add_special_tokens(backend.control)
        bos = [(BOS, tokenizer.token_to_id(BOS))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=bos)
        tokenizer.enable_truncation(8)
        tokenizer.save(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        config = {"chat_template": backend.template, "bos_token": BOS, "eos_token": EOS}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        backend.overrides["/v1/completions"] = self.complete

    async def complete(self, request):
        body = await request.json()
        if isinstance(body["prompt"], str) and not self.takes_text:
            message = "Tokenizer not available when `skip_tokenizer_init=True`"
            return web.json_response({"error": {"message": message}}, status=400)
        self.prompts.append(body["prompt"])
        ids = self.tokenizer.encode(BOS + self.reply + EOS, add_special_tokens=False).ids[1:]
        groups = [ids[start : start + self.per_frame] for start in range(0, len(ids), self.per_frame)]
        choices = [{"text": "", "token_ids": group, "finish_reason": None} for group in groups]
        choices[-1]["finish_reason"] = "stop"
        return web.Response(text="".join(f"data: {json.dumps({'choices': [one]})}\n\n" for one in choices))


@pytest.fixture(params=[byte_level, sentencepiece])
async def ids_only(request, start_backend, tmp_path):
    backend = await start_backend("vllm", "always_thinks")
    return backend.url, IdsOnly(backend, request.param(), tmp_path)


@pytest.mark.parametrize(("per_frame", "takes_text"), [(1, False), (3, False), (50, True)])
async def test_ids_are_decoded_whatever_the_frames(ids_only, start_proxy, tmp_path, per_frame, takes_text):
    url, model = ids_only
    model.per_frame, model.takes_text = per_frame, takes_text
    proxy = await start_proxy(url, tokenizer=str(tmp_path))
    model.reply = "Plån</think>晴れ 🌞 today"
    assert await proxy.chat() == Result("Plån", "晴れ 🌞 today", [], "stop")
    model.reply = "Plan</think>Sunny<|unused|> more"
    stop = model.tokenizer.token_to_id("<|unused|>")
    assert await proxy.chat(stop_token_ids=[stop]) == Result("Plan", "Sunny", [], "stop")


async def test_a_prompt_has_one_bos_and_typed_tokens_stay_whole_as_text(ids_only, start_proxy, tmp_path):
    url, model = ids_only
    proxy = await start_proxy(url, tokenizer=str(tmp_path))
    typed = f"Say {BOS} and {EOS}, then <|unused|>"
    await proxy.chat(messages=[{"role": "user", "content": typed}])
    ids, tokenizer = model.prompts[-1], model.tokenizer
    assert typed in tokenizer.decode(ids, skip_special_tokens=False)
    assert [ids.count(tokenizer.token_to_id(token)) for token in (BOS, EOS, "<|unused|>")] == [1, 1, 0]


async def test_a_continued_answer_keeps_its_first_space(ids_only, start_proxy, tmp_path):
    url, model = ids_only
    proxy = await start_proxy(url, tokenizer=str(tmp_path))
    model.reply = " sunny"
    messages = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": "It is"}]
    assert (await proxy.chat(messages=messages, continue_final_message=True)).content == " sunny"


@pytest.mark.parametrize(("lack", "reason"), [("extra", "`tokenizers` extra"), ("file", "tokenizer.json: ")])
async def test_what_is_lacking_is_named(start_backend, start_proxy, tmp_path, monkeypatch, lack, reason):
    backend = await start_backend("vllm")
    IdsOnly(backend, byte_level(), tmp_path)
    if lack == "extra":
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    else:
        (tmp_path / "tokenizer.json").write_text("{}")
    proxy = await start_proxy(backend.url, tokenizer=str(tmp_path), wait=False)
    await eventually(lambda: any(reason in one.problem for one in proxy.service.pool.replicas))
    assert not await proxy.is_ready()
