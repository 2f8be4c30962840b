"""SentencePiece, built with `sentencepiece` from a file's metadata."""

from gguf import TokenType
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary


class SentencePiece:
    add_bos = True

    def __init__(self, file: ModelFile, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        model = sentencepiece_model_pb2.ModelProto()
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.trainer_spec.byte_fallback = TokenType.BYTE in vocabulary.types
        model.normalizer_spec.add_dummy_prefix = file.value("tokenizer.ggml.add_space_prefix", bool, True)
        model.normalizer_spec.remove_extra_whitespaces = False
        scores = file.array("tokenizer.ggml.scores", float)
        unknown = file.value("tokenizer.ggml.unknown_token_id", int, 0)
        try:
            for token, (text, kind, score) in enumerate(zip(vocabulary.texts, vocabulary.types, scores, strict=True)):
                # GGUF numbers its token types as SentencePiece does. Special tokens are matched before this class
                # sees the text, so here they are all control pieces, which text never produces.
                if token == unknown:
                    kind = TokenType.UNKNOWN
                elif kind not in (TokenType.NORMAL, TokenType.BYTE):
                    kind, text = TokenType.CONTROL, f"<special {token}>"
                model.pieces.add(piece=text, score=score, type=int(kind))
            self._processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise BadInput(f"{file.path} has a damaged SentencePiece vocabulary: {error}") from error

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def piece(self, token: int) -> bytes:
        text = self._vocabulary.texts[token]
        if self._vocabulary.types[token] == TokenType.BYTE:
            return bytes.fromhex(text[3:5])
        return text.replace("\u2581", " ").encode()
