"""The settings of the media tier, the ingress and the store."""

import ipaddress
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from beamsplit.settings.section import MIB, Resources, Section

PASSWORD_VARIABLE = "BEAMSPLIT_STORE_PASSWORD"
SQLITE_URL = r"sqlite:///+(?P<path>[^/?][^?]*(?<!/))"
FILES_URL = r"~?/(?!.*://).*|(s3|gs)://[\w.-]+(/[^?#]*)?"
REDIS_URL = r"rediss?://([^/?#]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?(\?.*)?"


class FetchSettings(Section):
    enabled: bool = True
    allow: tuple[str, ...] = ()
    """Host names and networks that may be fetched although they are not public."""
    timeout_s: PositiveFloat = 15
    max_redirects: int = Field(default=5, ge=0)

    @field_validator("allow")
    @classmethod
    def _hosts_or_networks(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                if not re.fullmatch(r"[\w.-]+", entry):
                    raise ValueError(
                        f"{entry!r} is neither a host name nor a network such as 10.0.0.0/8"
                    ) from None
        return entries


class DocumentSettings(Section):
    max_bytes: PositiveInt = 64 * MIB
    max_pages: PositiveInt = 1000
    max_characters: PositiveInt = 4_000_000
    """Of text, in all the files of a request."""
    max_files: int = Field(default=64, ge=0)
    processes: PositiveInt = 2
    """How many PDFs a replica works on at once, each in a process of its own."""
    memory_bytes: int = Field(default=1024 * MIB, ge=128 * MIB)
    timeout_s: PositiveFloat = 60


class MediaSettings(Section):
    resources: Resources = Resources()
    fetch: FetchSettings = FetchSettings()
    documents: DocumentSettings = DocumentSettings()
    allowed_folders: tuple[Path, ...] = ()
    max_image_bytes: PositiveInt = 64 * MIB
    max_video_bytes: PositiveInt = 1024 * MIB
    max_pixels: PositiveInt = 120_000_000
    max_listed_frames: PositiveInt = 768
    max_video_s: PositiveFloat = 3 * 3600
    video_timeout_s: PositiveFloat = 60
    decode_threads: PositiveInt = 4
    decode_memory_bytes: PositiveInt = 1024 * MIB
    cache_bytes: int = Field(default=512 * MIB, ge=0)
    url_cache_s: float = Field(default=60, ge=0)


class GrammarSettings(Section):
    """What compiling the grammar for one request's tools and format may cost."""

    workers: PositiveInt = 2
    cpu_s: float = Field(default=20, gt=0, le=3600)
    memory_bytes: PositiveInt = 512 * MIB


class IngressSettings(Section):
    resources: Resources = Resources()
    max_body_bytes: PositiveInt = 256 * MIB
    max_body_values: PositiveInt = 2_000_000
    max_body_containers: PositiveInt = 200_000
    body_memory_bytes: PositiveInt = 640 * MIB
    body_timeout_s: PositiveFloat = 60
    max_prompt_characters: PositiveInt = 4_000_000
    admission_wait_s: PositiveFloat = 5
    grammar: GrammarSettings = GrammarSettings()
    api_keys_env: str | None = None
    api_keys_file: Path | None = None
    teams_file: Path | None = None
    allow_anonymous: bool = False
    """Lets a server that has no keys admit everyone, at any address."""
    cors_origins: tuple[str, ...] = ()
    replica_wait_s: PositiveFloat = 120
    keep_alive_s: PositiveFloat = 10
    max_failovers: int = Field(default=2, ge=0)


class StoreSettings(Section):
    """Where responses, files, batches and usage are kept."""

    url: str | None = Field(default=None, repr=False)
    files_url: str | None = Field(default=None, repr=False)
    ttl_s: float = Field(default=24 * 3600, ge=0, le=10**9)
    max_bytes: int = Field(default=4096 * MIB, ge=0)
    max_files_bytes: int = Field(default=16384 * MIB, ge=0)

    @property
    def is_on(self) -> bool:
        """Whether anything that users send is kept. Usage is counted either way."""
        return bool(self.ttl_s and self.max_bytes)

    @property
    def sqlite_path(self) -> str:
        """Empty unless `url` names an SQLite file."""
        if not (match := re.fullmatch(SQLITE_URL, self.url or "")):
            return ""
        return match["path"] if match["path"].startswith("~/") else f"/{match['path']}"

    @field_validator("files_url")
    @classmethod
    def _folder_or_bucket(cls, url: str) -> str:
        if not re.fullmatch(FILES_URL, url := url.removeprefix("file://")):
            raise ValueError(
                "write it as the absolute path of a folder on the head node, s3://BUCKET/FOLDER or "
                "gs://BUCKET/FOLDER. Credentials go in the environment of the ingress's nodes"
            )
        return url

    @field_validator("url")
    @classmethod
    def _sqlite_or_redis(cls, url: str) -> str:
        if re.fullmatch(SQLITE_URL, url):
            return url
        # The value is not quoted, because it may hold a password.
        if not re.fullmatch(REDIS_URL, url):
            raise ValueError(
                "write it as redis://HOST:PORT/DATABASE, with rediss:// for TLS, or as "
                "sqlite:///FOLDER/FILE for an absolute path on the head node"
            )
        parts = urlsplit(url)
        if parts.password or any("password" in name for name in parse_qs(parts.query)):
            raise ValueError(
                "it holds a password, and Serve prints and logs all of `args`. Put the password "
                f"in the variable {PASSWORD_VARIABLE} on the ingress's nodes, and change it if "
                "`serve run` or `serve deploy` has been given this config"
            )
        return url
