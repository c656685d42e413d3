"""Finds a checkpoint's files in a folder or on the hub, and reads and writes its files of named tensors."""

import contextlib
import functools
import json
import logging
import math
import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike
from safetensors import SafetensorError, safe_open

from rlhf_jax.errors import UserError
from rlhf_jax.hf import tiny
from rlhf_jax.models.quantization import Quantized
from rlhf_jax.parallel import hosts

# `TAG` is in the metadata of every model card that this library writes, so that the card can be recognised.
CARD, TAG = "README.md", "rlhf-jax"
_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_QUANTISED = "Quantised weights are read only from safetensors files that bitsandbytes wrote."

# An export saves the weights that Transformers cannot load in this file, under these parameter paths:
#   head/...         a classifier's bias, or a whole head that Transformers lacks for the model family
#   value_head/...   a language model's value head; an algorithm's other arrays are in value_head/guide/
#   reader/...       the extra heads of a question answering model
#   .../adapter/...  bottleneck adapters
#   quantized/FORMAT/PATH/a, b   the LoRA factors that were merged into a quantised matrix, of rank 0 if none
SIDE_FILE = "rlhf_jax.safetensors"


class Files:
    """A checkpoint's files, in a local folder or on the Hub (`name` or `name@revision`).

    `huggingface_hub` handles login and caching.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        path = Path(name).expanduser()
        self.folder = path if name and path.is_dir() else None
        self._downloaded: dict[str, Path | None] = {}
        if self.folder and revision:
            raise UserError(f"{name} is a folder, so it has no revision {revision!r}. Omit the revision.")
        if not self.folder and path.name.startswith("export") and path.parent.name and path.parent.is_dir():
            raise UserError(
                f"{name} does not exist: the run in {path.parent} has not exported. Finish it, or use "
                "--mode=export on it."
            )
        if not self.folder and "@" in name:
            self.name, self.revision = name.split("@", 1)
            if revision not in (None, self.revision):
                raise UserError(f"{name} names another revision than {revision!r}. Give only one.")

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def path(self, file: str) -> Path | None:
        """Returns a file's local path, downloading it if needed, or None if there is no such file."""
        if tiny.is_tiny(self.name):
            return None
        if self.folder:
            return self.folder / file if (self.folder / file).is_file() else None
        if file not in self._downloaded:
            self._downloaded[file] = self._download(file)
        return self._downloaded[file]

    def json(self, file: str) -> Any:
        """Returns the parsed content of a JSON file, or None if there is no such file."""
        path = self.path(file)
        try:
            return json.loads(path.read_bytes()) if path else None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None

    def lacks(self, what: str, remedy: str) -> UserError:
        """Returns the error to raise when the required file `what` is missing."""
        if self.folder:
            return UserError(f"{self} has no {what}. {remedy}")
        if _offline():
            return UserError(
                f"{self} is not a folder, the cache has no {what} for it, and HF_HUB_OFFLINE is set. "
                "Unset it to download the model."
            )
        return UserError(f"{self} is not a folder, and the hub has no {what} under that name. {remedy}")

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        logging.getLogger("huggingface_hub.utils._http").addFilter(_not_a_retry)
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                # A Hub mirror reports a missing file with a plain 404, without the Hub's error header.
                return None
            # The Hub is unreachable. Assume that the file does not exist if offline mode is on, or if the
            # local cache says so.
            if _offline() or try_to_load_from_cache(self.name, file, revision=self.revision) is not None:
                return None
            raise UserError(
                f"{self} is not a folder, and {file} could not be fetched ({_reason(cause or error)}). Check "
                "the name and the network, or set HF_HUB_OFFLINE=1 to use only what is in the cache."
            ) from None
        except errors.GatedRepoError:
            raise UserError(f"{self} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise UserError(f"{self.name} has no revision {self.revision!r}. See its hub page.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"{self.name!r} is neither a folder nor a model that the Hugging Face hub serves "
                f"({_reason(error)}). Check the name and, for a private model, HF_TOKEN."
            ) from None
        except Exception as error:
            # An interrupted download raises exception types that are specific to the HTTP client.
            raise UserError(
                f"{file} of {self} could not be fetched ({_reason(error)}). Check the network and the free "
                "disk space, and try again."
            ) from error


def _not_a_retry(record: logging.LogRecord) -> bool:
    """Filters out the hub client's warnings about retries. If all retries fail, one error says why."""
    return not any(words in record.getMessage() for words in ("thrown while requesting", "Retrying in"))


def _offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _reason(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


class Lazy(NamedTuple):
    """A tensor that is loaded on demand: `read()` returns it as a float32 array on the host."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Lazy":
        return cls(array.shape, lambda: array)

    def transposed(self) -> "Lazy":
        """Swaps the last two axes."""
        return Lazy((*self.shape[:-2], *self.shape[:-3:-1]), lambda: self.read().swapaxes(-1, -2))


def under(leaves: Mapping[str, Lazy], name: str) -> dict[str, Lazy]:
    """Returns the leaves whose slash-separated path has `name` as one of its parts."""
    return {path: leaf for path, leaf in leaves.items() if name in path.split("/")}


def has_algorithm_heads(side: Mapping[str, Lazy]) -> bool:
    """Returns True if the value head in `SIDE_FILE` has extra parts, such as ILQL's Q heads."""
    parts = {path.split("/")[1] for path in under(side, "value_head")}
    return not parts <= {"input", "pool", "norm", "score"}


def has_weights(files: Files) -> bool:
    return any(files.path(f"{name}.index.json") or files.path(name) for name in (_SAFE, _PICKLED))


def open_weights(
    files: Files, safe: str = _SAFE, pickled: str = _PICKLED, raw: bool = False
) -> dict[str, Lazy]:
    """Opens a single or sharded checkpoint and returns its tensors. Safetensors files are preferred.

    With `raw`, the tensors of a safetensors file are read in their stored types instead of float32.
    """
    for name, open_file in ((safe, functools.partial(open_safetensors, raw=raw)), (pickled, _open_pickle)):
        if path := files.path(name):
            return open_file(path)
        if index := files.json(f"{name}.index.json"):
            tensors: dict[str, Lazy] = {}
            for shard in sorted(set(index.get("weight_map", {}).values())):
                if not (path := files.path(shard)):
                    raise files.lacks(shard, "Its index lists that file; fetch the checkpoint again.")
                tensors |= open_file(path)
            return tensors
    raise files.lacks(f"{safe} or {pickled}", "Save it again with `save_pretrained`.")


def open_safetensors(path: Path, raw: bool = False) -> dict[str, Lazy]:
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None

    def read(name: str) -> np.ndarray:
        if raw:
            return file.get_tensor(name)
        if (dtype := file.get_slice(name).get_dtype()) not in ("F64", "F32", "BF16", "F16"):
            raise UserError(f"{name} in {path} has type {dtype}. {_QUANTISED}")
        return file.get_tensor(name).astype(np.float32, copy=False)

    names = file.keys()
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return {name: Lazy(shape, functools.partial(read, name)) for name, shape in shapes.items()}


def _open_pickle(path: Path) -> dict[str, Lazy]:
    try:
        import torch
    except ImportError:
        raise UserError(
            f"{path} can be read only by PyTorch. Run `pip install torch` (the CPU build will do), or "
            "convert the checkpoint to safetensors with `save_pretrained` where PyTorch is installed."
        ) from None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        state = None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UserError(
            f"{path} is damaged, cut short, or holds more than named tensors, which is not safe to "
            "load. Fetch it again, or save the model with `save_pretrained`."
        )

    def read(name: str) -> np.ndarray:
        if not state[name].is_floating_point() or state[name].element_size() < 2:
            raise UserError(f"{name} in {path} has type {state[name].dtype}. {_QUANTISED}")
        # Copy, so that the array is not a view of the memory-mapped file.
        return state[name].detach().to(torch.float32, copy=True).numpy()

    return {name: Lazy(tuple(x.shape), functools.partial(read, name)) for name, x in state.items()}


def to_host(x: ArrayLike | Lazy | Quantized) -> np.ndarray:
    """Fetches a whole array to the host as float32. With several processes, all of them must call this."""
    x = x.dequantized(np.float32) if isinstance(x, Quantized) else x
    return np.asarray(x.read() if isinstance(x, Lazy) else hosts.fetch(x), np.float32)


def _bytes(tensor: Lazy, dtype: DTypeLike) -> int:
    return math.prod(tensor.shape) * np.dtype(dtype).itemsize


class Writer:
    """Writes files into a folder. Every process must call the same methods, but only the first writes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.active = folder, hosts.is_main()

    def text(self, name: str, text: str) -> None:
        if self.active:
            (self.folder / name).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def json(self, name: str, content: Mapping[str, Any]) -> None:
        self.text(name, json.dumps(content, indent=2, sort_keys=True))

    def tensors(self, name: str, tensors: Mapping[str, Lazy], dtype: DTypeLike = np.float32) -> None:
        """Writes a safetensors file one tensor at a time.

        The `safetensors` package is not used, because its writer needs all the tensors in memory at once.
        """
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end, path, type_name = 0, self.folder / name, _TYPES[np.dtype(dtype).name]
        for key, tensor in tensors.items():
            start, end = end, end + _bytes(tensor, dtype)
            header[key] = {"dtype": type_name, "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)

        def append(data: Any) -> None:
            try:
                with path.open("ab") as file:
                    file.write(data)
            except OSError as error:
                raise UserError(f"{path} cannot be written ({error.strerror}). Free some space.") from None

        hosts.on_main(functools.partial(append, len(text).to_bytes(8, "little") + text))
        for tensor in tensors.values():
            array = np.ascontiguousarray(tensor.read(), dtype).reshape(tensor.shape)
            hosts.on_main(functools.partial(append, array.reshape(-1).view(np.uint8)))

    def weights(self, tensors: Mapping[str, Lazy], dtype: DTypeLike, shard_bytes: int) -> None:
        """Writes `model.safetensors`, or shards and an index if the tensors exceed `shard_bytes`."""
        sizes = {name: _bytes(x, dtype) for name, x in tensors.items()}
        shards: list[dict[str, Lazy]] = []
        for name, tensor in tensors.items():
            if not shards or sum(sizes[other] for other in shards[-1]) + sizes[name] > shard_bytes:
                shards.append({})
            shards[-1][name] = tensor
        if len(shards) == 1:
            return self.tensors("model.safetensors", tensors, dtype)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            self.tensors(file, shard, dtype)
            weight_map |= dict.fromkeys(shard, file)
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        self.json("model.safetensors.index.json", index)


@contextlib.contextmanager
def replacing(folder: str | Path) -> Iterator[Writer]:
    """Writes to a temporary folder and renames it, so that `folder` never holds a partial export."""
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and _replaceable(folder)):
        raise UserError(f"{folder} exists and is not a saved model. Choose another folder.")
    new, old = (folder.with_name(f".{folder.name}.{state}") for state in ("new", "old"))
    writer = Writer(new)
    if writer.active:
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir(parents=True)
    try:
        yield writer
        if writer.active:
            if folder.exists():
                shutil.rmtree(old, ignore_errors=True)
                folder.rename(old)
            new.rename(folder)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        if writer.active:
            shutil.rmtree(new, ignore_errors=True)
    hosts.all_gather(None)  # no host continues before the folder exists


def exported_card(folder: Path) -> dict[str, Any]:
    """Returns the metadata of the folder's model card if this library wrote it, or else an empty dict."""
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(folder / CARD) or {}
        return metadata if TAG in metadata["tags"] else {}
    except Exception:
        # A missing file, invalid YAML and a missing field each raise a different exception type.
        return {}


def _replaceable(folder: Path) -> bool:
    """Whether the folder is safe to overwrite: it is empty, or looks like an earlier model export."""
    entries = list(folder.iterdir())
    suffixes = (".safetensors", ".json", ".jinja", ".model", ".txt")
    has_weights = any(entry.suffix == ".safetensors" for entry in entries)
    names = ["additional_chat_templates", CARD] if exported_card(folder) else ["additional_chat_templates"]
    known = all(entry.suffix in suffixes or entry.name in names for entry in entries)
    return not entries or (has_weights and known)
