"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import logging
from pathlib import Path
from typing import Any

from rlhf_jax.errors import UserError
from rlhf_jax.hf import tiny


class Files:
    """A folder, a hub name or `name@revision`. `huggingface_hub` handles login and caching."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = Path(name).expanduser() if name and Path(name).expanduser().is_dir() else None
        self._found: dict[str, Path | None] = {}
        if self.folder and revision:
            raise UserError(f"{name} is a folder, so it has no revision {revision!r}. Omit the revision.")
        path = Path(name).expanduser()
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
        if file not in self._found:
            self._found[file] = self._download(file)
        return self._found[file]

    def json(self, file: str) -> Any:
        """Returns the parsed content of a JSON file, or None if there is no such file."""
        path = self.path(file)
        try:
            return json.loads(path.read_bytes()) if path else None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None

    def lacks(self, what: str, remedy: str) -> UserError:
        """Returns the error for a missing required file. In offline mode only the cache was searched."""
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
                return None  # a mirror's 404, which lacks the hub's error header
            # The hub did not answer. The cache also records which files are known not to exist.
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
        except Exception as error:  # a broken transfer raises the HTTP client's own types
            raise UserError(
                f"{file} of {self} could not be fetched ({_reason(error)}). Check the network and the free "
                "disk space, and try again."
            ) from error


def _not_a_retry(record: logging.LogRecord) -> bool:
    """Drops the two lines that the hub client logs per retry. If all fail, our error gives the cause."""
    return not any(words in record.getMessage() for words in ("thrown while requesting", "Retrying in"))


def _offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _reason(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__
