"""Remove the credentials from a camera's URL, for logs and error messages."""

import binascii
import re

_CHANNEL = re.compile(
    r"(?<![a-z])(?:channels?|ch|cam(?:era)?|stream|subtype)[=/_]?\d{1,3}(?!\w)", re.I
)


def redact_url(url: str) -> str:
    """Return only the host, any channel parameter, and a checksum of the path and query.

    A password may be in the user information, the query or the path.
    """
    scheme, _, rest = url.partition("://")
    # An @ after the host may be in a password too, which makes the host ambiguous.
    if re.search(r"[/?#].*@", rest):
        host, path = "", rest.rpartition("@")[2]
    else:
        host, *paths = re.split(r"[/?#]", rest.rpartition("@")[2], maxsplit=1)
        path = "".join(paths)
    if not path:
        return f"{scheme}://{host}"
    checksum = binascii.crc_hqx(path.encode(errors="replace"), 0)
    channels = _CHANNEL.findall(re.sub(r"(?i)(pass|pwd|token|key|auth)[^&/]*", "", path))
    return f"{scheme}://{host} ({' '.join([*channels, f'#{checksum:04x}'])})"
