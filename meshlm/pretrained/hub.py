"""Fetches a model's files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from meshlm.errors import UserError


def download(name: str, patterns: Sequence[str], *, beside: Path | None = None) -> Path:
    """The folder in the hub's cache that holds the matching files. If the hub is down, the cache serves.

    Args:
        beside: what an earlier call returned, to get files of the same commit whatever was pushed since.
    """
    import huggingface_hub
    from huggingface_hub import errors

    no_folder = f"There is no folder {name!r}"
    commit = beside.name if beside else None
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
    except errors.HFValidationError:
        advice = "Copy it to this machine." if "://" in name else "Check the path."
        raise UserError(f"{no_folder}, and that is not a name on the Hugging Face hub. {advice}") from None
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on the Hugging Face hub, and run `hf auth login`."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise UserError(
                f"{no_folder}, and the Hugging Face hub offers no such model. Check the path or the name. "
                "For a private model, run `hf auth login`."
            ) from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{no_folder}, and it cannot be fetched from the Hugging Face hub ({cause}). Check the "
            "connection, HF_ENDPOINT and HF_HUB_OFFLINE, or download the model elsewhere and give its folder."
        ) from None
