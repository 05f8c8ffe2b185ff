"""One commit of a repository on the Hugging Face hub, kept in the hub's usual cache."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxinfer_convert.files import SMALL_FILES, CheckpointError


@dataclass(frozen=True)
class Snapshot:
    repo: str
    folder: Path
    cache_variable = "HF_HUB_CACHE"

    @classmethod
    def open(cls, repo: str, revision: str | None) -> Self:
        """Fetch the small files. That settles the commit, so a branch that moves later changes nothing."""
        return cls(repo, _download(repo, revision, SMALL_FILES, progress=False))

    @property
    def commit(self) -> str:
        return self.folder.name

    def sizes(self) -> dict[str, int]:
        from huggingface_hub.hf_api import HfApi, RepoFile

        with _explained(self.repo, self.commit):
            entries = list(HfApi().list_repo_tree(self.repo, revision=self.commit, recursive=True))
        blobs = self.folder.parents[1] / "blobs"  # by content, so commits share the files that did not change
        sizes = {}
        for file in entries:
            if isinstance(file, RepoFile):
                blob = blobs / (file.lfs.sha256 if file.lfs else file.blob_id)
                sizes[file.path] = 0 if blob.exists() or (self.folder / file.path).exists() else file.size
        return sizes

    def fetch(self, patterns: Sequence[str], progress: bool) -> None:
        _download(self.repo, self.commit, patterns, progress)

    def read(self, name: str, start: int, stop: int) -> bytes:
        from huggingface_hub import constants, hf_hub_url, utils

        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = utils.http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        utils.hf_raise_for_status(response)
        return response.content

    def check_unchanged(self, names: Sequence[str]) -> None:
        """A commit cannot change."""


def _download(repo: str, revision: str | None, patterns: Sequence[str], progress: bool) -> Path:
    """Fetch the matching files. When the hub cannot be reached, this gives what the local cache has."""
    warnings.filterwarnings("ignore", "IProgress not found")  # in a notebook without widgets, the bars are text
    from huggingface_hub import snapshot_download, utils  # slow to import, and a folder does not need it

    logging.getLogger(snapshot_download.__module__).addFilter(_is_news)
    with _explained(repo, revision), nullcontext() if progress else utils.disable_progress_bars():
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    """Turn an error of the hub's client into one line with the cause and the remedy."""
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "is gated; accept its licence on huggingface.co, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision or 'main'}; give one of its branches, tags or commits"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a folder nor a model on the hub; check the spelling, or set HF_TOKEN if it is private"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        cache = f"the local cache at revision {revision}" if revision else "the local cache"
        trouble = "cannot be reached; check the network"
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            response = error.__cause__.response
            trouble = f"answered {response.status_code} to {response.url}; try again later"
        cause = f"is not a folder, is not wholly in {cache}, and the hub {trouble}"
    except Exception as error:  # a full disk, or whatever the hub's HTTP client of the day raises
        cause = f"could not be downloaded: {' '.join(str(error).split())}"
    raise CheckpointError(f"{repo} {cause}")


def _is_news(record: logging.LogRecord) -> bool:
    """A request that matches nothing ends in an error of our own, and needs no warning besides."""
    return not record.getMessage().startswith("No files matched")
