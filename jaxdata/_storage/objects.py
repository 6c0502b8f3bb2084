"""S3, Google Cloud Storage and HTTP through obstore, whose requests run outside the GIL."""

import base64
import json
import os
import posixpath
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from jaxdata._base.extras import extra
from jaxdata._storage import forked
from jaxdata._storage.backends import Backend, Fault, Listing, Meta, fault_of

SCHEMES = "s3", "s3a", "gs", "gcs", "http", "https"
# fsspec's names, which pandas and Hugging Face have taught everyone.
_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
    "requester_pays": "request_payer",
}
_AWS_VARIABLES = "ACCESS_KEY_ID", "WEB_IDENTITY_TOKEN_FILE", "SKIP_SIGNATURE", "CONTAINER_"
_LARGEST_UNRANGED = 2**26
_LONGEST_REQUEST = timedelta(minutes=15)


@dataclass(frozen=True)
class Objects(Backend):
    root: str = field(repr=False, compare=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)
    timeout: float
    _token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(
        cls, root: str, user: str, tail: str, options: Mapping[str, Any], timeout: float
    ) -> "Objects":
        """`options` are under obstore's names or fsspec's."""
        extra("obstore", "remote")
        scheme, _, host = root.partition("://")
        given = {**options, **options.get("client_kwargs", {})}
        given.pop("client_kwargs", None)
        for name, each in given.items():
            if isinstance(each, str) and each != each.strip() and name != "service_account_key":
                raise Fault(400, f"storage_options' {name} has white space around it")
        client = dict(given.pop("client_options", {}))
        client |= {name: given.pop(name) for name in ["allow_http"] if name in given}
        if scheme.startswith("http"):
            headers = dict(given.pop("headers", {}))
            if user:
                headers["Authorization"] = (
                    f"Basic {base64.b64encode(unquote(user[:-1]).encode()).decode()}"
                )
            root, client = root + tail.partition("#")[0], {"default_headers": headers} | client
        elif scheme.startswith("s3"):
            root, given = f"s3://{host}", _for_s3(given, user)
        else:
            root, given = f"gs://{host}", _for_google(given)
        return cls(
            root,
            {n: v for n, v in given.items() if v is not None} | {"client_options": client},
            timeout,
        )

    @property
    def identity(self) -> Any:
        return self.root, self.options.get("endpoint"), self.options.get("base_url")

    def head(self, key: str) -> Meta | None:
        return forked.call(_tried, _head, self, key) if key else None

    def list(self, key: str) -> Listing:
        if self.root.startswith("http"):
            raise Fault(405, "a web server has no listings. Name each file, or a manifest")
        return forked.call(_tried, _list, self, key)

    def get(self, key: str, start: int, stop: int) -> tuple[Any, Meta | None]:
        return forked.call(_tried, _get, self, key, start, stop)


def _for_s3(given: dict[str, Any], user: str) -> dict[str, Any]:
    options = {_S3_NAMES.get(name, name.removeprefix("aws_")): each for name, each in given.items()}
    options = {
        _S3_NAMES.get(name, name): each for name, each in options.items() if each is not None
    }
    if user:
        options["access_key_id"], _, options["secret_access_key"] = map(
            unquote, user[:-1].partition(":")
        )
    names = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
    options.setdefault("endpoint", next(filter(None, map(os.environ.get, names)), None))
    known = any(
        map(options.get, ("access_key_id", "skip_signature", "credential_provider", "profile"))
    )
    if not known and not any(n.startswith(f"AWS_{v}") for n in os.environ for v in _AWS_VARIABLES):
        files = (
            os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        )
        if any(os.path.exists(os.path.expanduser(each)) for each in files):
            options["profile"] = ""
        elif os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            raise Fault(401, "there are no credentials")
    return options


def _for_google(options: dict[str, Any]) -> dict[str, Any]:
    token = options.pop("token", None)
    options.pop("project", None)
    if "endpoint_url" in options:
        options["base_url"] = options.pop("endpoint_url")
    if options.pop("anon", False) or token == "anon":
        options["skip_signature"] = True
    elif isinstance(token, Mapping):
        options["service_account_key"] = json.dumps(token)
    elif token not in (None, "google_default", "cloud"):
        options["application_credentials" if os.path.exists(token) else "bearer_token"] = token
    return options


@lru_cache(maxsize=256)
def _client(objects: Objects) -> Any:
    stores, options = extra("obstore.store", "remote"), dict(objects.options)
    if (profile := options.pop("profile", None)) is not None:
        # obstore doesn't read AWS's own files.
        session = extra("boto3", "remote").Session(profile_name=profile or None)
        provider = extra("obstore.auth.boto3", "remote").Boto3CredentialProvider
        options["credential_provider"] = provider(session)
    wait = timedelta(seconds=objects.timeout)
    limits = {"connect_timeout": wait, "read_timeout": wait, "timeout": _LONGEST_REQUEST}
    options["client_options"] = {"allow_http": True, **limits, **options["client_options"]}
    kinds = {"s3": stores.S3Store, "gs": stores.GCSStore}
    kind = kinds.get(objects.root[:2], stores.HTTPStore)
    return kind.from_url(objects.root, **options, retry_config={"max_retries": 0})


def _tried(request: Any, objects: Objects, *arguments: Any) -> Any:
    try:
        client = _client(objects)
    except ImportError:
        raise
    except Exception as error:
        raise Fault(400, f"storage_options or the credentials can't be used: {error}") from None
    try:
        return request(client, *arguments)
    except Fault:
        raise
    except Exception as error:
        if "empty path segment" in str(error):
            raise Fault(400, "a key in it has two slashes in a row. Rename that object") from None
        if "redirect without LOCATION" in str(error):
            raise Fault(301, "the bucket is in another region. Set AWS_REGION") from None
        raise fault_of(error) from None


def _meta(found: Mapping[str, Any]) -> Meta:
    tag = (found["e_tag"] or "").removeprefix("W/").strip('"')
    return Meta(found["size"], tag or None, found["last_modified"].timestamp())


def _head(client: Any, key: str) -> Meta:
    try:
        return _meta(client.head(key))
    except Exception as error:
        # A presigned URL allows only GET. The body is never read.
        if type(client).__name__ != "HTTPStore" or fault_of(error).args[0] not in (403, 405, 501):
            raise
        return _meta(client.get(key).meta)


def _list(client: Any, key: str) -> Listing:
    found = client.list_with_delimiter(key)
    folders: Listing = {posixpath.basename(each): None for each in found["common_prefixes"]}
    # Consoles mark a folder with an empty object of its name.
    objects = (each for each in found["objects"] if each["path"] != key)
    files = {posixpath.basename(each["path"]): _meta(each) for each in objects}
    return files | {name: None for name in folders if not (name in files and files[name].size)}


def _get(client: Any, key: str, start: int, stop: int) -> tuple[Any, Meta]:
    try:
        result, part = client.get(key, options={"range": (start, stop)}), slice(None)
    except extra("obstore.exceptions", "remote").NotSupportedError:
        result, part = client.get(key), slice(start, stop)
        if result.meta["size"] > _LARGEST_UNRANGED:
            raise Fault(405, "its server can't send ranges. Use another, or a local copy") from None
    meta = _meta(result.meta)
    return result.bytes()[part], meta
