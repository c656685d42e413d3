"""A checkpoint's tokenizer: added tokens, stop tokens, and the special tokens around a prompt."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf_jax.errors import UserError
from rlhf_jax.hf import tiny
from rlhf_jax.hf.checkpoint import Checkpoint
from rlhf_jax.hf.family import Config
from rlhf_jax.hf.storage import Files
from rlhf_jax.models.architecture import Architecture
from rlhf_jax.status import status

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")
_REPLY = "\ue000"  # a placeholder for the text of a reply
MARKERS = "token_type_markers"  # the key in an export's config.json that lists the `token=type` entries
# The key in generation_config.json that lists the stop token ids that training added.
RUN_STOPS = "rlhf_jax_run_stop_tokens"


def load_tokenizer(files: Files) -> "PreTrainedTokenizerBase":
    if not any(map(files.path, _FILES)):
        raise files.lacks("tokenizer files", "Add them with `tokenizer.save_pretrained`.")
    from transformers import AutoTokenizer

    try:
        name = str(files.folder or files.name)
        return AutoTokenizer.from_pretrained(name, revision=files.revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer of {files} cannot be loaded: {error}") from None


@dataclass
class TokenizedCheckpoint(Checkpoint):
    """A checkpoint with its tokenizer, and with a run's changes to that."""

    added_tokens: tuple[str, ...] = ()
    # Entries of the form `token=type`: the text from that token onwards gets that token type id.
    type_markers: tuple[str, ...] = ()
    # The ids of additional tokens that the model is trained to end a response with.
    extra_stop_tokens: tuple[int, ...] = ()
    chat_template: str | None = None  # Jinja source that overrides the checkpoint's template

    @functools.cached_property
    def _tokenizer_and_new_ids(self) -> tuple["PreTrainedTokenizerBase", range]:
        from tokenizers import AddedToken

        files = self.files if any(map(self.files.path, _FILES)) else self.base
        if tiny.is_tiny(files.name):
            size, add_eos = self.stored_arch.vocab_size, self.stored_arch.encoder is not None
            tokenizer = tiny.tokenizer(add_eos=add_eos, size=size, images=self.is_wrapped)
        else:
            with status(f"Loading the tokenizer of {files}"):
                tokenizer = load_tokenizer(files)
        if self.chat_template:
            tokenizer.chat_template = self.chat_template
        if not (tokens := self.added_tokens):
            return tokenizer, range(0)
        if isinstance(tokens, str) or not all(isinstance(token, str) and token for token in tokens):
            raise UserError(
                f"added_tokens is {tokens!r}. Give a tuple of non-empty strings, such as ('<sep>',)."
            )
        before, known = len(tokenizer), tokenizer.get_added_vocab()
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
        return tokenizer, range(before, len(tokenizer)) or range(0)

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._tokenizer_and_new_ids[0]

    @property
    def new_ids(self) -> range:
        """The ids of the `added_tokens` that were not already in the checkpoint's vocabulary."""
        return self._tokenizer_and_new_ids[1] if self.added_tokens else range(0)

    def use_default_chat_template(self, template: str | None) -> None:
        """Gives the tokenizer the chat template `template`, unless it already has one."""
        if not self.tokenizer.chat_template:
            self.chat_template = self.tokenizer.chat_template = template

    @functools.cached_property
    def arch(self) -> Architecture:
        arch = self.stored_arch.with_vocabulary(max(self.stored_arch.vocab_size, self.new_ids.stop))
        if self.markers and arch.token_types != "words":
            raise UserError("model.type_markers is set, but only GPT-2 reads token types. Set it to ().")
        markers = []
        for entry in self.markers:
            token, _, kind = str(entry).rpartition("=")
            ids = self._encode(token)
            if len(ids) != 1 or not kind.isdecimal() or int(kind) >= arch.vocab_size:
                raise UserError(
                    f"model.type_markers has {entry!r}. Each entry is one token and its type, as in "
                    "`<bos>=1`. A new token also goes in model.added_tokens."
                )
            markers.append((ids[0], int(kind)))
        return dataclasses.replace(arch, type_markers=tuple(markers))

    @property
    def markers(self) -> tuple[str, ...]:
        return self.type_markers or tuple(self.config.get(MARKERS) or ())

    @functools.cached_property
    def tokenless(self) -> set[int]:
        """The ids that the model can output but the tokenizer lacks, as in a padded vocabulary."""
        return set(range(self.arch.vocab_size)) - set(self.tokenizer.get_vocab().values())

    # Where a response ends

    @property
    def generation_config(self) -> Config:
        return self.json("generation_config.json") or {}

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The EOS ids that the checkpoint declares. Each training completion ends with one of them."""
        eos_ids = [self.tokenizer.eos_token_id]
        for config in (self.generation_config, self.config):
            ids = config.get("eos_token_id")
            ids = ids if isinstance(ids, list) else [ids]
            eos_ids += [i for i in ids if i not in config.get(RUN_STOPS, ())]
        return tuple(dict.fromkeys(i for i in eos_ids if i is not None and 0 <= i < self.arch.vocab_size))

    @property
    def learned_stop_tokens(self) -> tuple[int, ...]:
        """The ids that the model is trained to end a response with, other than the checkpoint's EOS ids.

        They are the chat template's end-of-turn token, `extra_stop_tokens`, and any stop tokens added by the
        run that exported the checkpoint. They are kept out of `stop_tokens` because that list affects how
        the data is tokenised, and so the data's hash.
        """
        ending = self._turn_ending()
        end_of_turn = [] if set(ending) & set(self.stop_tokens) else ending[:1]
        inherited = self.generation_config.get(RUN_STOPS, ())
        ids = dict.fromkeys([*inherited, *end_of_turn, *self.extra_stop_tokens])
        return tuple(i for i in ids if i not in self.stop_tokens and i < self.arch.vocab_size)

    def _turn_ending(self) -> list[int]:
        """Returns the ids of added tokens, such as `<|im_end|>`, that the chat template ends a reply with."""
        import jinja2

        if not self.tokenizer.chat_template:
            return []
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        try:
            ending = self.tokenizer.apply_chat_template(chat, tokenize=False).partition(_REPLY)[2]
        except (jinja2.TemplateError, TypeError, ValueError):
            return []  # a broken chat template is reported later, if a data row uses it
        added = {i for token, i in self.tokenizer.get_added_vocab().items() if token.strip()}
        return [i for i in self._encode(ending) if i in added]

    @property
    def stop_strings(self) -> tuple[str, ...]:
        strings = self.generation_config.get("stop_strings") or ()
        return (strings,) if isinstance(strings, str) else tuple(strings)

    # From text to token ids

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _affixes(self, whole: list[int]) -> tuple[list[int], list[int]]:
        """Returns the ids in `whole` before those of the text "a", and the ids after them."""
        text = self._encode("a")
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(text)] == text)
        return whole[:start], whole[start + len(text) :]

    @functools.cached_property
    def prompt_affixes(self) -> tuple[list[int], list[int]]:
        """The special token ids to put before a prompt and after it. A decoder-only model gets none after."""
        prefix, suffix = self._affixes(self.tokenizer.encode("a"))
        return prefix, [] if self.arch.causal and not self.arch.encoder else suffix

    @functools.cached_property
    def second_affixes(self) -> tuple[list[int], list[int]]:
        """The special ids before and after the second text of a pair, for a model such as BERT."""
        return self._affixes(self.tokenizer.encode("a", "a")[len(self.tokenizer.encode("a")) :])

    @property
    def second_type(self) -> int:
        """The token type that an encoder's tokenizer gives the second text of a pair."""
        return 0 if self.arch.causal else self.tokenizer("a", "a").get("token_type_ids", [0])[-1]

    def encode_prompt(self, text: str, templated: bool = False) -> list[int]:
        """Returns a prompt's token ids, with `prompt_affixes` added unless the text already has them.

        Set `templated` if a chat template produced the text. Nothing is then added for a decoder-only model.
        """
        ids = self._encode(text)
        if templated and not self.arch.encoder:
            return ids
        prefix, suffix = self.prompt_affixes
        ids = ids if ids[: len(prefix)] == prefix else prefix + ids
        return ids if ids[len(ids) - len(suffix) :] == suffix else ids + suffix

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenises a response, without special tokens.

        For a decoder-only model, the response directly continues the prompt. The leading space that
        tokenizers such as SentencePiece add to a text is therefore left out.
        """
        if self._line_break:
            ids = self._encode("\n" + text)
            if ids[: len(self._line_break)] == self._line_break:
                return ids[len(self._line_break) :]
        return self._encode(text)

    @functools.cached_property
    def _line_break(self) -> list[int]:
        """The token ids of a newline if the tokenizer adds a leading space, as SentencePiece does; else [].

        Tokenising a text after a newline, and then dropping these ids, avoids the added space.
        """
        if self.arch.encoder or not self.arch.causal:
            return []
        first, second, line_break = map(self._encode, "ab\n")
        return [] if self.tokenizer.decode(first + second) == "ab" else line_break
