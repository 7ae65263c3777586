"""The versions of what the check depends on, read without importing any of it."""

from importlib import metadata

PACKAGES = ("torch", "triton", "transformers", "tokenizers", "numpy")


def installed_versions() -> dict[str, str | None]:
    return {package: _version(package) for package in PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
