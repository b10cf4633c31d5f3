"""For backends that run without a tokenizer, and so take and give only token ids."""

from collections.abc import Callable, Sequence

from ..errors import SetupError
from ..prompt.shield import SEAM
from ..prompt.tokenizer_files import TokenizerFiles

Decoder = Callable[[Sequence[int]], str]


class IdCodec:
    def __init__(self, files: TokenizerFiles) -> None:
        need = "the backend streams token ids and no text, which needs"
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise SetupError(f"{need} Sluicegate's `tokenizers` extra") from None
        file = files.find("tokenizer.json")
        if not file:
            raise SetupError(f"{need} --tokenizer with a tokenizer.json")
        self._tokenizer = Tokenizer.from_file(str(file))

    def encode(self, prompt: str) -> list[int]:
        parts = self._tokenizer.encode_batch(prompt.split(SEAM), add_special_tokens=False)
        return [token for part in parts for token in part.ids]

    def decoder(self) -> Decoder:
        """Decodes one stream, keeping back the bytes of an unfinished character."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return lambda ids: "".join(stream.step(self._tokenizer, token) or "" for token in ids)
